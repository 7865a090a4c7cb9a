//! A run's runners and wheel functions. One that may have started is never started again.

use anyhow::{Context, Result};
use brine_access::Denied;
use brine_orchestration::{ActionKey, return_of};
use brine_runtime::locked::Locked;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, text};
use tokio::time::sleep;

use super::job_action::CANCEL_GRACE;
use super::record::{Action, ActionKind, Entry, StoredVerdict, Verdicts};
use super::run::Run;
use super::starts_run;
use crate::jobs::has_secret_answer;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Callee {
    Runner,
    Wheel,
}

impl Run {
    pub(super) async fn call(
        &self,
        callee: Callee,
        key: ActionKey,
        call: Call,
    ) -> Result<(Jid, StoredVerdict)> {
        let function = call.function.clone();
        let known = self.state.locked().record.action(&key).cloned();
        let is_new = known.is_none();
        let action = match known {
            Some(action) => action,
            None => self.intend_call(callee, &key, &call).await?,
        };
        let jid = action.jid;
        if let Some(verdict) = action.verdicts.into_values().next() {
            return Ok((jid, verdict));
        }
        self.commit().await?;
        let verdict = match (action.kind, self.check()) {
            (ActionKind::Run(_), _) => {
                let verdict = tokio::select! {
                    biased;
                    () = self.stopped() => None,
                    verdict = self.run_nested(jid, call, is_new) => Some(verdict),
                };
                verdict.context("the run has stopped")?
            }
            _ if !is_new => StoredVerdict::Unknown("its master stopped while it ran".into()),
            (_, Err(error)) => StoredVerdict::NotRun(format!("{error:#}")),
            (_, Ok(())) => {
                let gave_up = async {
                    self.stopped().await;
                    sleep(CANCEL_GRACE).await
                };
                tokio::select! {
                    verdict = self.send_call(callee, jid, call) => verdict,
                    () = gave_up => StoredVerdict::Unknown("the run stopped while it ran".into()),
                }
            }
        };
        let verdicts = Verdicts::from([(function, verdict.clone())]);
        self.append(Entry::Outcome { key, verdicts, is_open: false });
        // Unlike a job's, this outcome is nowhere else.
        self.commit().await?;
        Ok((jid, verdict))
    }

    async fn intend_call(&self, callee: Callee, key: &ActionKey, call: &Call) -> Result<Action> {
        self.check()?;
        self.check_room()?;
        let is_secret = match callee {
            Callee::Runner => has_secret_answer(call),
            Callee::Wheel => {
                call.function.starts_with("key.gen") || call.function == "config.values"
            }
        };
        if is_secret {
            self.append(Entry::HasSecrets);
        }
        let (function, is_run) =
            (call.function.clone(), callee == Callee::Runner && starts_run(&call.function));
        let kind = if is_run { ActionKind::Run(function) } else { ActionKind::Call(function) };
        let (attempt, jid, verdicts) = (key.attempt, self.runs.jobs.new_jid(), Verdicts::new());
        let mut action = Action { attempt, jid, kind, verdicts, is_open: true };
        let earlier = self.state.locked().record.earlier_action(key).cloned();
        match earlier {
            Some(earlier) if earlier.verdicts.values().any(StoredVerdict::has_succeeded) => {
                action = Action { attempt, ..earlier };
            }
            Some(earlier) if is_run && self.runs.find(earlier.jid).await?.is_some() => {
                action.jid = earlier.jid
            }
            _ => {}
        }
        self.append(Entry::Intent(key.clone(), action.clone()));
        Ok(action)
    }

    async fn send_call(&self, callee: Callee, jid: Jid, call: Call) -> StoredVerdict {
        match self.runs.client().call(self.principal.clone(), callee, call, jid).await {
            (value, Ok(())) => StoredVerdict::Succeeded(text::encode(&value)),
            (_, Err(error)) if error.is::<Denied>() => StoredVerdict::NotRun(format!("{error:#}")),
            (Value::Null, Err(error)) => StoredVerdict::returned(1, format!("{error:#}").into()),
            (value, Err(_)) => StoredVerdict::returned(1, value),
        }
    }

    /// Another run is stored too, so it is waited for again after a restart, and is resumed with this
    /// one.
    async fn run_nested(&self, jid: Jid, call: Call, is_new: bool) -> StoredVerdict {
        let starter = call.function.clone();
        // The starter's return, and whether the run has succeeded.
        let answer = async {
            if self.runs.find(jid).await?.is_none() {
                let (value, outcome) = self
                    .runs
                    .client()
                    .call(self.principal.clone(), Callee::Runner, call, jid)
                    .await;
                outcome?;
                // Files that do not compile leave no run.
                if self.runs.find(jid).await?.is_none() {
                    return Ok((value, false));
                }
            } else if is_new {
                self.runs.reopen(jid, &self.principal).await?;
            }
            let answer = self.runs.answer(jid).await?;
            let has_succeeded = answer["retcode"].as_u64() == Some(0);
            Ok((return_of(&starter, answer), has_succeeded))
        };
        let answer: Result<(Value, bool)> = answer.await;
        if !self.runs.find(jid).await.is_ok_and(|found| found.is_none_or(|it| !it.has_secrets)) {
            self.append(Entry::HasSecrets);
        }
        match answer {
            Ok((value, has_succeeded)) => StoredVerdict::returned(i32::from(!has_succeeded), value),
            Err(error) => StoredVerdict::returned(1, format!("{error:#}").into()),
        }
    }
}
