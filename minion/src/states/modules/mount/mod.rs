//! The `mount` states.

mod fstab;
mod mounted;

use anyhow::Result;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::AbsolutePath;
use brine_system::line_file::Change;
use brine_system::mounts::active::ActiveMount;
use brine_system::mounts::fstab::{Entry, Fstab};
use brine_system::mounts::options::Options;
use brine_system::mounts::{self, Field, Mount, device, swap};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(mounted::Mounted, Unmounted, Swap, fstab::Present, fstab::Absent);

/// The steps of one state. Those that were taken are reported even if a later one fails.
struct Steps {
    is_test: bool,
    outcome: Outcome,
}

impl Steps {
    /// `unchanged` is the comment if `apply` takes no step.
    fn run(
        context: &Context<'_>,
        unchanged: String,
        apply: &dyn Fn(&mut Self) -> Result<()>,
    ) -> Result<Outcome> {
        let mut steps = Self { is_test: context.test, outcome: Outcome::unchanged("") };
        if let Err(error) = apply(&mut steps) {
            steps.say(&format!("{error:#}"));
            steps.outcome.result = Some(false);
        } else if steps.outcome.comment.is_empty() {
            steps.say(&unchanged);
        }
        Ok(steps.outcome)
    }

    fn say(&mut self, line: &str) {
        if !self.outcome.comment.is_empty() {
            self.outcome.comment.push('\n');
        }
        self.outcome.comment += line;
    }

    /// Takes a step, except in test mode. `apply` returns its changes, or null if it had no effect.
    fn take(&mut self, subject: &str, done: &str, apply: &dyn Fn() -> Result<Value>) -> Result<()> {
        if self.is_test {
            self.outcome.result = None;
            self.say(&format!("{subject} would be {done}"));
        } else if let Value::Object(changes) = apply()? {
            self.outcome.changes.extend(changes);
            self.say(&format!("{subject} was {done}"));
        }
        Ok(())
    }

    /// Saves a changed fstab. `word` reports the change.
    fn persist(&mut self, fstab: &Fstab, name: &str, done: &str, word: &str) -> Result<()> {
        let save = || fstab.save().map(|()| json!({"persist": word}));
        self.take(&format!("The fstab entry of {name}"), done, &save)
    }
}

#[derive(Deserialize)]
struct Unmounted {
    name: Field,
    device: Option<Field>,
    config: Option<AbsolutePath>,
    #[serde(default)]
    persist: bool,
    user: Option<String>,
}

impl State<BlockingContext> for Unmounted {
    const NAME: &str = "mount.unmounted";
    const HELP: &str = "Unmounts a directory, and with `persist` removes it from the fstab.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (host, name, device) = (context.host, &self.name, self.device.as_deref());
        Steps::run(context, "Target was already unmounted".into(), &|steps| {
            if ActiveMount::of(host, name, device)?.is_some() {
                steps.take(name, "unmounted", &|| {
                    mounts::unmount(host, name, self.user.as_deref(), false)?;
                    Ok(json!({"umount": true}))
                })?;
            }
            if self.persist {
                let mut fstab = Fstab::open(host, self.config.as_deref())?;
                if fstab.remove(name, device) {
                    steps.persist(&fstab, name, "removed", "purged")?;
                }
            }
            Ok(())
        })
    }
}

#[derive(Deserialize)]
struct Swap {
    name: Field,
    persist: Option<bool>,
    config: Option<AbsolutePath>,
}

impl State<BlockingContext> for Swap {
    const NAME: &str = "mount.swap";
    const HELP: &str = "Activates a swap device or file, and adds it to the fstab.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (host, name) = (context.host, &self.name);
        Steps::run(context, format!("Swap {name} already active"), &|steps| {
            if swap::status(host, name)?.is_none() {
                steps.take(&format!("Swap {name}"), "activated", &|| {
                    swap::activate(host, name, None)
                })?;
            }
            if self.persist == Some(false) {
                return Ok(());
            }
            // An entry that the host has already keeps its options, and its name for the device.
            let mut fstab = Fstab::open_existing(host, self.config.as_deref())?;
            let paths = device::paths(host, name)?;
            for entry in fstab.entries().filter(|entry| entry.fstype == "swap") {
                if entry.device == **name
                    || device::paths(host, &entry.device)?.iter().any(|it| paths.contains(it))
                {
                    return Ok(());
                }
            }
            let (point, options) = (&Field::try_from("none".to_owned())?, &Options::default());
            let mount = Mount { point, device: name, fstype: "swap", options, user: None };
            match fstab.set(&Entry::new(&mount, 0, 0), &[], false) {
                Change::Update => steps.persist(&fstab, name, "updated", "update"),
                _ => steps.persist(&fstab, name, "added", "new"),
            }
        })
    }
}
