//! The `brine-key` command.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::cli::{self, CommonFlags, UsageError};
use brine_runtime::key_file;
use brine_runtime::logging::Level;
use brine_runtime::output::{OutputFlags, Printer};
use brine_runtime::terminal::sanitize;
use brine_wire::PublicKey;
use brine_wire::value::{Map, Value, json};
use clap::{Args, Parser, ValueEnum};

use super::connection::{Connection, RemoteFlags};
use crate::api::request::{KeyList, Request};
use crate::minions::keys::lists::{
    LISTS, MASTER_KEY_NAME, check_unambiguous, details, ids, matcher,
};
use crate::minions::keys::{Action, IncludedStates, KeyState, ListedKey, UNCONFIRMED};

const ALL_STATES: [KeyState; 4] = [LISTS[0].0, LISTS[1].0, LISTS[2].0, LISTS[3].0];

/// Lists, accepts, rejects and deletes minions' keys
///
/// MATCH is an id, a glob, or a comma-separated list of them. To match a literal star, question
/// mark, opening bracket or comma, put it in brackets.
#[derive(Parser)]
#[command(name = "brine-key", version, mut_arg("log_level", |flag| flag.short(None)))]
struct Flags {
    #[command(flatten)]
    task: Task,
    /// Accept rejected keys too
    #[arg(long)]
    include_rejected: bool,
    /// Reject accepted keys too
    #[arg(long)]
    include_accepted: bool,
    /// Accept or reject denied keys too. Accepting one replaces the current key for that id
    #[arg(long)]
    include_denied: bool,
    /// Both --include-rejected and --include-accepted
    #[arg(long)]
    include_all: bool,
    /// Show one list: accepted, unaccepted, rejected, denied or all. A log level here sets the log
    /// level instead
    #[arg(short, long, value_name = "LIST")]
    list: Vec<String>,
    /// The directory for the files of --gen-keys [default: .]
    #[arg(long, value_name = "DIR", requires = "gen_keys")]
    gen_keys_dir: Option<PathBuf>,
    /// Do not ask before changing keys
    #[arg(short, long)]
    yes: bool,
    /// Do not report changes
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    common: CommonFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    remote: RemoteFlags,
}

#[derive(Args)]
#[group(multiple = false)]
struct Task {
    /// List all keys, which is the default
    #[arg(short = 'L', long)]
    list_all: bool,
    /// Accept pending keys
    #[arg(short, long, value_name = "MATCH")]
    accept: Option<String>,
    /// Accept all pending keys
    #[arg(short = 'A', long)]
    accept_all: bool,
    /// Reject pending keys
    #[arg(short, long, value_name = "MATCH")]
    reject: Option<String>,
    /// Reject all pending keys
    #[arg(short = 'R', long)]
    reject_all: bool,
    /// Delete keys. Deleting an accepted key also deletes everything that its minion registered
    #[arg(short, long, value_name = "MATCH")]
    delete: Option<String>,
    /// Delete all keys
    #[arg(short = 'D', long)]
    delete_all: bool,
    /// List the accepted keys of a restored master, then admit those minions
    #[arg(long)]
    confirm_restore: bool,
    /// Show fingerprints. The master's own key is named master.pub
    #[arg(short, long, value_name = "MATCH")]
    finger: Option<String>,
    /// Show all fingerprints
    #[arg(short = 'F', long)]
    finger_all: bool,
    /// Show public keys
    #[arg(short, long, value_name = "MATCH")]
    print: Option<String>,
    /// Show all public keys
    #[arg(short = 'P', long)]
    print_all: bool,
    /// Write a minion's key pair to NAME.pem and NAME.pub, for pre-seeding. This needs no master
    #[arg(long, value_name = "NAME")]
    gen_keys: Option<String>,
}

pub fn main() -> Result<ExitCode> {
    let mut flags: Flags = cli::parse();
    let lists = flags.lists()?;
    if let Some(name) = &flags.task.gen_keys {
        generate_keys(name, flags.gen_keys_dir.as_deref().unwrap_or(Path::new(".")))?;
        return Ok(ExitCode::SUCCESS);
    }
    let settings = flags.common.start_master_client()?;
    let master = flags.remote.connection(&flags.common, &settings)?;
    let keys: KeyList = master.send(&Request::ListKeys)?.only_item()?;
    let mut printer = flags.output.open(None, Default::default())?;

    let task = &flags.task;
    if keys.needs_confirmation && !task.confirm_restore {
        tracing::warn!("{UNCONFIRMED}");
    }
    if let Some(pattern) = [&task.accept, &task.reject, &task.delete].into_iter().flatten().next() {
        check_unambiguous(pattern, &keys.minions)?;
    }
    let pattern_for = |one: &Option<String>, all: bool| one.clone().or(all.then(|| "*".to_owned()));
    if let Some(pattern) = pattern_for(&task.accept, task.accept_all) {
        change_keys(Action::Accept, &pattern, keys, &flags, &master, &mut printer)?;
    } else if let Some(pattern) = pattern_for(&task.reject, task.reject_all) {
        change_keys(Action::Reject, &pattern, keys, &flags, &master, &mut printer)?;
    } else if let Some(pattern) = pattern_for(&task.delete, task.delete_all) {
        change_keys(Action::Delete, &pattern, keys, &flags, &master, &mut printer)?;
    } else if task.confirm_restore {
        confirm_restore(&keys, &flags, &master, &mut printer)?;
    } else if let Some(pattern) = pattern_for(&task.finger, task.finger_all) {
        show(&describe(&pattern, &keys, PublicKey::fingerprint)?, &mut printer)?;
    } else if let Some(pattern) = pattern_for(&task.print, task.print_all) {
        show(&describe(&pattern, &keys, PublicKey::to_string)?, &mut printer)?;
    } else {
        show(&ids(&keys.minions, |state, _| lists.contains(&state)), &mut printer)?;
    }
    printer.flush()?;
    Ok(ExitCode::SUCCESS)
}

impl Flags {
    /// Parses `-l`, which names a key list in `salt-key` and a log level in Salt's other commands.
    /// Both are accepted here.
    fn lists(&mut self) -> Result<Vec<KeyState>> {
        let mut lists = Vec::new();
        for word in &self.list {
            match word.to_lowercase().as_str() {
                "acc" | "accepted" => lists.push(KeyState::Accepted),
                "pre" | "un" | "unaccepted" => lists.push(KeyState::Pending),
                "rej" | "rejected" => lists.push(KeyState::Rejected),
                "den" | "denied" => lists.push(KeyState::Denied),
                "all" => lists.extend(ALL_STATES),
                other => match Level::from_str(other, true) {
                    Ok(level) => self.common.log_level = Some(level),
                    Err(_) => bail!(UsageError(format!(
                        "there is no list {word:?}; choose accepted, unaccepted, rejected, denied or all"
                    ))),
                },
            }
        }
        Ok(if lists.is_empty() { ALL_STATES.to_vec() } else { lists })
    }

    fn included_states(&self) -> IncludedStates {
        IncludedStates {
            accepted: self.include_accepted || self.include_all,
            rejected: self.include_rejected || self.include_all,
            denied: self.include_denied,
        }
    }
}

fn generate_keys(name: &str, directory: &Path) -> Result<()> {
    if name.is_empty() || name.contains('/') {
        bail!(UsageError(format!(
            "{name:?} is not a file name; use --gen-keys-dir for a directory"
        )));
    }
    let path = |extension| std::path::absolute(directory.join(format!("{name}.{extension}")));
    key_file::generate_pair(&path("pem")?, &path("pub")?)
}

/// Applies `action` to the matching keys. The request carries the exact keys that were shown, so a
/// key that changes in the meantime is not touched.
fn change_keys(
    action: Action,
    pattern: &str,
    keys: KeyList,
    flags: &Flags,
    master: &Connection,
    printer: &mut Printer,
) -> Result<()> {
    let (verb, done) = match action {
        Action::Accept => ("accept", "accepted"),
        Action::Reject => ("reject", "rejected"),
        Action::Delete => ("delete", "deleted"),
    };
    let (matches, included) = (matcher(pattern), flags.included_states());
    let mut chosen = keys.minions;
    chosen.retain(|key| action.selects(key.state, included) && matches(key.id.as_str()));
    // An id can have only one accepted key. If two match, keep the first.
    chosen.dedup_by(|later, first| action == Action::Accept && later.id == first.id);
    if chosen.is_empty() {
        ensure!(pattern == "*", "{pattern:?} matches no key that can be {done}; see brine-key -L");
        tracing::warn!("there is no key to {verb}");
        return Ok(());
    }
    if !flags.yes {
        confirm(&format!(
            "These keys will be {done}:\n{}",
            format_lists(&ids(&chosen, |_, any| any))
        ))?;
    }
    let changed: Vec<ListedKey> =
        master.send(&Request::ChangeKeys(action, chosen.clone()))?.only_item()?;
    if printer.format().is_some() {
        printer.print(&ids(&changed, |_, any| any))?;
    } else if !flags.quiet {
        for key in &changed {
            writeln!(printer.raw(), "Key for minion {} {done}.", sanitize(key.id.as_str()))?;
        }
    }
    printer.flush()?;
    let missed = chosen.len() - changed.len();
    ensure!(
        missed == 0,
        "{missed} of the keys changed meanwhile and were not {done}; see brine-key -L"
    );
    Ok(())
}

fn confirm_restore(
    keys: &KeyList,
    flags: &Flags,
    master: &Connection,
    printer: &mut Printer,
) -> Result<()> {
    if !keys.needs_confirmation {
        tracing::warn!("this master's keys need no confirmation");
        return Ok(());
    }
    show(&ids(&keys.minions, |state, _| state == KeyState::Accepted), printer)?;
    printer.flush()?;
    if !flags.yes {
        confirm(
            "These minions will be admitted, also any whose key was revoked after the backup.\n",
        )?;
    }
    master.send(&Request::ConfirmKeys)?.only_item()
}

fn confirm(prompt: &str) -> Result<()> {
    eprint!("{prompt}Proceed? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(
        answer.trim().to_lowercase().starts_with('y'),
        "nothing was changed; answer y, or pass --yes"
    );
    Ok(())
}

fn describe(pattern: &str, keys: &KeyList, detail: fn(&PublicKey) -> String) -> Result<Value> {
    let glob = matcher(pattern);
    let matches = |id: &str| id == pattern || glob(id);
    let mut lists = Map::new();
    if matches(MASTER_KEY_NAME) {
        let key = keys.master.context(
            "this master has no key until it has joined a cluster; see brine-run cluster.members",
        )?;
        lists.insert("local", json!({MASTER_KEY_NAME: detail(&key)}));
    }
    let found = Vec::from_iter(keys.minions.iter().filter(|key| matches(key.id.as_str())).cloned());
    lists.extend(details(&found, detail));
    ensure!(!lists.is_empty(), "{pattern:?} matches no key; see brine-key -L");
    Ok(lists.into())
}

fn show(lists: &Value, printer: &mut Printer) -> std::io::Result<()> {
    match printer.format() {
        Some(_) => printer.print(lists),
        None => printer.raw().write_all(format_lists(lists).as_bytes()),
    }
}

fn format_lists(lists: &Value) -> String {
    let mut lines = Vec::new();
    for (name, list) in lists.as_object().into_iter().flatten() {
        let heading = LISTS.iter().find(|list| name == list.1).map_or("Local Keys", |list| list.2);
        lines.push(format!("{heading}:"));
        lines.extend(
            list.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned),
        );
        let details = list.as_object().into_iter().flatten();
        lines.extend(
            details.map(|(id, detail)| format!("{id}:  {}", detail.as_str().unwrap_or_default())),
        );
    }
    lines.iter().map(|line| format!("{}\n", sanitize(line))).collect()
}
