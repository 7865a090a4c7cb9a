//! `salt.rollout`: changes its targets in waves, and stops before a bad change reaches them all.
//!
//! Every decision follows from the step's arguments and from what the journal has, so executing the
//! step again reaches the same point without repeating an action. The `ledger` outlives a resume.

mod action;
mod admission;
mod command;
mod driver;
mod judgement;
mod ledger;
mod placeholder;
mod progress;
mod quorum;
mod report;
#[cfg(test)]
mod tests;
mod waves;

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::config::{OneOrMany, Seconds};
use brine_sls::render::sls_paths;
use brine_states::{Chunk, Context, Outcome, State};
use brine_wire::value::{Map, Value};
use brine_wire::{Call, codec};
use serde::Deserialize;

use self::action::{Action, Hook, Role};
pub use self::command::rollout_request;
use self::driver::{Driver, Settings};
pub use self::ledger::Phase;
pub use self::progress::{Problem, RolloutProgress, TargetProgress, WaveProgress};
use self::waves::Size;
use crate::host::Host;
use crate::salt_arguments;
use crate::step::Step;

/// Longer than a minion takes to reconnect after a restart of its master.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

const DEFAULT_WAVES: [Size; 2] = [Size::Count(1), Size::Percent(10.0)];

#[derive(Deserialize)]
pub(crate) struct Rollout {
    #[serde(rename = "name")]
    _name: String,
    tgt: Option<OneOrMany<String>>,
    tgt_type: Option<TargetKind>,
    sls: Option<OneOrMany<String>>,
    #[serde(default)]
    highstate: bool,
    fun: Option<String>,
    #[serde(default)]
    arg: OneOrMany<Value>,
    kwarg: Option<Map>,
    pillar: Option<Map>,
    pillarenv: Option<String>,
    waves: Option<OneOrMany<String>>,
    spread_by: Option<String>,
    before: Option<Hook>,
    check: Option<Hook>,
    after: Option<Hook>,
    max_failures: Option<String>,
    rollback: Option<OneOrMany<String>>,
    timeout: Option<Seconds>,
    #[serde(default)]
    ignore_quorum: bool,
    #[serde(default)]
    test: bool,
    /// The target and the call of `brine --waves`, in place of `tgt` and `fun`.
    encoded_job: Option<Vec<u8>>,
}

impl State<Step> for Rollout {
    const NAME: &'static str = "salt.rollout";
    const HELP: &'static str = "Applies SLS files or runs a function in waves, with a health check, \
        hooks around each target, a budget of failures and a rollback.";

    fn check(&self) -> Result<()> {
        self.settings(None).map(drop)
    }

    fn apply(self, context: &Context<'_, Step>) -> Result<Outcome> {
        let settings = self.settings(Some(context.chunk))?;
        let mut driver = Driver::start(context.host, &context.chunk.tag(), &settings)?;
        if context.test || self.test { driver.preview() } else { Ok(driver.run()) }
    }
}

impl Rollout {
    /// The calls that the rollout may make, except those that depend on the target.
    pub(crate) fn calls(&self, chunk: &Chunk) -> Vec<Call> {
        let Ok(settings) = self.settings(Some(chunk)) else { return Vec::new() };
        settings.actions().filter_map(Action::fixed_call).cloned().collect()
    }

    /// Fails if no environment has a file of the rollback. Nothing else would show that until a bad
    /// release needs it. The targets' settings may choose the environment, and expand a glob.
    pub(crate) fn ensure_rollback_exists(&self, host: &dyn Host) -> Result<()> {
        let names = self.rollback.iter().flat_map(|it| &it.0).flat_map(|it| it.split(','));
        for name in names.map(str::trim).filter(|it| !it.contains(['*', '?', '['])) {
            ensure!(
                has_sls(host, name)?,
                "`rollback` names the SLS `{name}`, which the file server does not have"
            );
        }
        Ok(())
    }

    fn settings(&self, chunk: Option<&Chunk>) -> Result<Settings> {
        let saltenv = chunk.filter(|it| it.names_environment).map(|it| it.environment.as_str());
        let (spec, call) = self.job(saltenv)?;
        let hook = |role: Role, hook: &Option<Hook>| {
            let action = hook.as_ref().map(|hook| hook.action(role));
            action.transpose().with_context(|| format!("argument `{}`", role.name()))
        };
        let rollback = match &self.rollback {
            Some(names) => {
                ensure!(!names.0.is_empty(), "`rollback` names no SLS file");
                let mut rollback = self.state_call(Some(names), saltenv);
                if self.encoded_job.is_some() && call.function.starts_with("state.") {
                    let is_shared = |name: &str| ["pillar", "pillarenv", "saltenv"].contains(&name);
                    rollback
                        .kwargs
                        .extend(call.kwargs.iter().filter(|it| is_shared(&it.0)).cloned());
                }
                Some(Action::on_target(Role::Rollback, rollback))
            }
            None => None,
        };
        let max_failures = self.max_failures.as_deref().map_or(Ok(Size::Count(0)), str::parse);
        ensure!(self.spread_by.as_deref() != Some(""), "`spread_by` must name a grain");
        Ok(Settings {
            spec,
            change: Action::on_target(Role::Change, call),
            before: hook(Role::Before, &self.before)?,
            check: hook(Role::Check, &self.check)?,
            after: hook(Role::After, &self.after)?,
            rollback,
            sizes: self.sizes().context("argument `waves`")?,
            max_failures: max_failures.context("argument `max_failures`")?,
            spread_by: self.spread_by.clone(),
            timeout: self.timeout.map_or(DEFAULT_TIMEOUT, |it| it.0),
            keeps_quorum: !self.ignore_quorum,
            hides_output: chunk.is_some_and(|it| it.has_flag("no_log")),
        })
    }

    fn job(&self, saltenv: Option<&str>) -> Result<(TargetSpec, Call)> {
        if let Some(encoded) = &self.encoded_job {
            return Ok(codec::decode(encoded)?);
        }
        let tgt = self.tgt.as_ref().context("`tgt` is missing")?;
        let spec = salt_arguments::target_spec(&tgt.0, self.tgt_type.unwrap_or_default())?;
        let has_arguments = !self.arg.0.is_empty() || self.kwarg.is_some();
        ensure!(self.fun.is_some() || !has_arguments, "`arg` and `kwarg` need `fun`");
        let call = match (&self.sls, &self.fun, self.highstate) {
            (Some(names), None, false) if !names.0.is_empty() => {
                self.state_call(Some(names), saltenv)
            }
            (None, None, true) => self.state_call(None, saltenv),
            (None, Some(function), false) => {
                ensure!(
                    function.contains('.'),
                    "`fun` must be a function, such as service.restart"
                );
                ensure!(
                    self.rollback.is_some() || (self.pillar.is_none() && self.pillarenv.is_none()),
                    "`pillar` and `pillarenv` are for `sls`, `highstate` and `rollback`; give `fun` \
                     its own in `kwarg`"
                );
                salt_arguments::call(function.clone(), self.arg.0.clone(), self.kwarg.clone())
            }
            _ => bail!("salt.rollout needs exactly one of `sls`, `fun` and `highstate: True`"),
        };
        Ok((spec, call))
    }

    fn state_call(&self, names: Option<&OneOrMany<String>>, saltenv: Option<&str>) -> Call {
        let keywords: [(&str, Value); 3] = [
            ("pillar", self.pillar.clone().into()),
            ("pillarenv", self.pillarenv.clone().into()),
            ("saltenv", saltenv.into()),
        ];
        let given = keywords.into_iter().filter(|(_, value)| !value.is_null());
        Call {
            function: "state.apply".into(),
            args: names.iter().map(|names| Value::from(names.0.join(",")).into()).collect(),
            kwargs: given.map(|(name, value)| (name.into(), value.into())).collect(),
        }
    }

    fn sizes(&self) -> Result<Vec<Size>> {
        let Some(OneOrMany(given)) = &self.waves else { return Ok(DEFAULT_WAVES.to_vec()) };
        let sizes = given.iter().flat_map(|it| it.split(',')).map(str::parse::<Size>);
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        ensure!(!sizes.is_empty(), "it needs at least one size");
        ensure!(!sizes.iter().any(|size| size.is_zero()), "a wave cannot have the size 0");
        Ok(sizes)
    }
}

fn has_sls(host: &dyn Host, name: &str) -> Result<bool> {
    for (environment, _) in host.environments()? {
        let files = host.files(&environment)?;
        for path in sls_paths(name)? {
            if files.read(&path)?.is_some() {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
