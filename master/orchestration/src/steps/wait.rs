//! `salt.wait_for_event`

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_states::{Context, Outcome, State};
use brine_wire::value::{Value, json};
use serde::{Deserialize, Serialize};

use crate::host::LogEntry;
use crate::step::Step;

const DEFAULT_SECONDS: f64 = 300.0;

/// How often a wait looks whether its run was cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Deserialize)]
pub(super) struct WaitForEvent {
    name: String,
    id_list: OneOrMany<String>,
    event_id: Option<String>,
    timeout: Option<f64>,
    node: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Findings {
    /// Each event that was used, with the id that it answered for.
    seen: Vec<(String, String)>,
    missing: Vec<String>,
    has_gap: bool,
    /// A minion whose event named another minion.
    impostor: Option<String>,
}

impl State<Step> for WaitForEvent {
    const NAME: &'static str = "salt.wait_for_event";
    const HELP: &'static str = "Waits until, for each of `id_list`, there has been an event since the \
        run's start whose tag matches `name` and whose field `event_id` has that value.";

    fn check(&self) -> Result<()> {
        ensure!(self.node.as_deref().is_none_or(|it| it == "master"), "the only `node` is master");
        self.timeout().map(drop)
    }

    fn apply(self, context: &Context<'_, Step>) -> Result<Outcome> {
        if context.test {
            let comment = format!("Orchestration would wait for event '{}'", self.name);
            return Ok(Outcome::would_change(comment, Value::Null));
        }
        let step = context.host;
        let start = step.remember("start", || Ok(Timestamp::now()))?;
        let findings = step.remember("findings", || self.wait(step, start))?;
        let mut outcome = if findings.missing.is_empty() {
            step.consume(&findings.seen)?;
            let seconds = Timestamp::now().since(start).as_secs_f64();
            Outcome::unchanged(format!("All events seen in {seconds} seconds."))
        } else {
            let warnings = vec![format!("No event came for {}.", findings.missing.join(", "))];
            Outcome { warnings, ..Outcome::failed("Timeout value reached.") }
        };
        if findings.has_gap {
            outcome.warnings.push("The event log has lost events since the run started.".into());
        }
        if let Some(sender) = findings.impostor {
            outcome.warnings.push(format!("An event of {sender} for another minion was ignored."));
        }
        let seen = Vec::from_iter(findings.seen.into_iter().map(|(_, id)| id));
        Ok(outcome.with_changes((!seen.is_empty()).then(|| json!({"minions_seen": seen}))))
    }
}

impl WaitForEvent {
    /// With 0, only the events that are already in the log count.
    fn timeout(&self) -> Result<Duration> {
        Duration::try_from_secs_f64(self.timeout.unwrap_or(DEFAULT_SECONDS))
            .map_err(|_| anyhow!("`timeout` must be a number of seconds"))
    }

    fn wait(&self, step: &Step, start: Timestamp) -> Result<Findings> {
        let (consumed, timeout) = (step.consumed()?, self.timeout()?);
        let mut findings = Findings { missing: self.id_list.0.clone(), ..Findings::default() };
        let mut reader = step.host().events(&self.name)?;
        step.progress(json!({"waiting_for": findings.missing.clone()}));
        loop {
            step.journal().check()?;
            let left = timeout.saturating_sub(Timestamp::now().since(start));
            let (entries, seen_before) =
                (reader.next(left.min(POLL_INTERVAL))?, findings.seen.len());
            for entry in entries {
                let LogEntry::Event { sender, body } = entry else {
                    findings.has_gap = true;
                    continue;
                };
                for id in self.ids_in(&body) {
                    let Some(index) = findings.missing.iter().position(|it| *it == id) else {
                        continue;
                    };
                    if sender.as_ref().is_some_and(|it| *it != id) && step.host().is_minion(&id) {
                        findings.impostor.clone_from(&sender);
                        continue;
                    }
                    let answer = (python::text(&body["event_id"]), id);
                    if !consumed.contains(&answer) && !findings.seen.contains(&answer) {
                        findings.missing.remove(index);
                        findings.seen.push(answer);
                    }
                }
            }
            if findings.missing.is_empty() || left.is_zero() && reader.has_caught_up() {
                return Ok(findings);
            }
            if findings.seen.len() > seen_before {
                step.progress(json!({"waiting_for": findings.missing.clone()}));
            }
        }
    }

    /// The values of the field `event_id`, in the event or else in its `data`.
    fn ids_in(&self, body: &Value) -> Vec<String> {
        let field = self.event_id.as_deref().unwrap_or("id");
        // Salt's events lack these fields of the log, so they mean the sender's own.
        let outer =
            body.get(field).filter(|it| !it.is_null() && !["event_id", "seq"].contains(&field));
        match outer.unwrap_or(&body["data"][field]) {
            Value::Null => Vec::new(),
            Value::Array(ids) => ids.iter().map(python::text).collect(),
            id => vec![python::text(id)],
        }
    }
}
