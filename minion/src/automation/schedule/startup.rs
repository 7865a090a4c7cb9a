//! `startup_states`: one state run when the daemon starts.

use anyhow::Result;
use brine_runtime::config::{OneOrMany, Settings};
use brine_runtime::settings;
use brine_wire::Call;
use brine_wire::value::Value;

use super::Schedule;
use crate::exec::CallContext;
use crate::jobs::LocalRun;

settings! {
    struct StartupSettings {
        /// What to apply once the daemon has a master: `highstate`, or `sls` for `sls_list`.
        startup_states: String = String::new(),
        /// The SLS files of `startup_states: sls`.
        sls_list: OneOrMany<String> = OneOrMany::default(),
    }
}

/// Lets a scheduled state run start first, because it does not queue behind another run.
const HEAD_START: std::time::Duration = std::time::Duration::from_secs(1);

pub(crate) struct Startup(Option<Call>);

impl Startup {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let StartupSettings { startup_states, sls_list: OneOrMany(names) } = settings.section()?;
        let args = match startup_states.to_lowercase().as_str() {
            "" | "false" => return Ok(Self(None)),
            "highstate" => Vec::new(),
            "sls" if !names.is_empty() => vec![Value::from(names.join(",")).into()],
            "sls" => return Err(settings.invalid("startup_states", "`sls` needs `sls_list`")),
            other => {
                let why = format!("`{other}` is not supported; use `highstate` or `sls`");
                return Err(settings.invalid("startup_states", why));
            }
        };
        // This runs only once, so it queues behind any state run that the schedule has started.
        let kwargs = vec![("queue".into(), Value::from(true).into())];
        Ok(Self(Some(Call { function: "state.apply".into(), args, kwargs })))
    }
}

pub(super) async fn run(Startup(call): Startup, schedule: Schedule, ctx: CallContext) {
    let Some(call) = call else { return };
    if !ctx.settings.pillar.is_local() {
        schedule.links.wait_for_any().await;
    }
    super::await_masters(&schedule.links, &ctx.settings.masters).await;
    if !schedule.enabled_jobs(&ctx).is_empty() {
        tokio::time::sleep(HEAD_START).await;
    }
    let local_run = LocalRun {
        call,
        name: None,
        metadata: None,
        maxrunning: 1,
        is_listed: true,
        sends_return: true,
    };
    schedule.local_runs.start(&local_run, &ctx);
}
