//! `state.check`. To the engine's report on the state tree, it adds the mine, schedule and beacon
//! entries that cannot run, since those can also come from the pillar.

use anyhow::Result;
use brine_runtime::arguments::Keywords;
use brine_runtime::function::Return;
use brine_states::{StateCommand, conclude_check};
use brine_wire::value::{Map, json};

use super::beacons::Beacon;
use super::entries::{ConfigEntries, ConfigEntry};
use super::schedule::ScheduledJob;
use crate::exec::{CallContext, functions};
use crate::modules::mine::mine_errors;
use crate::states;

functions! {
    /// Reads every SLS without applying it, and lists what Brine does not support, with file and
    /// line. It takes the keywords of state.apply. With trust_python=True, the tree's Python may
    /// change the host, as in state.show_sls.
    async "state.check"(ctx, kwargs: Keywords) -> Return {
        let options = states::options(kwargs, &ctx)?;
        states::run_command(StateCommand::Check, options, ctx, add_entry_errors).await
    }
}

/// Adds each entry that cannot run to the report's `lacking` map.
fn add_entry_errors(report: &mut Return, ctx: &CallContext, pillar: &Map) -> Result<()> {
    let errors = [
        mine_errors(&ctx.settings.raw.section()?, &ctx.catalog(), pillar),
        entry_errors::<ScheduledJob>(ctx, pillar)?,
        entry_errors::<Beacon>(ctx, pillar)?,
    ];
    for (location, problem) in errors.into_iter().flatten() {
        report.value["lacking"][format!("use of {location}: {problem}").as_str()] =
            json!([location]);
    }
    conclude_check(report);
    Ok(())
}

fn entry_errors<T: ConfigEntry>(ctx: &CallContext, pillar: &Map) -> Result<Vec<(String, String)>> {
    let mut entries = ConfigEntries::<T>::configured(ctx)?;
    entries.update_from_pillar(Some(pillar[T::KEY].clone()), &ctx.catalog());
    Ok(entries.errors().map(|(location, problem)| (location, problem.to_owned())).collect())
}
