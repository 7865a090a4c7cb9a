//! The decision on every request, whichever way it came in. What no rule admits is denied.
//!
//! A job's hosts are known only once its target is resolved, so [`Resolver::admit`] completes the
//! decision, before the job does anything.
//!
//! [`Resolver::admit`]: crate::query::fleet::Resolver::admit

use anyhow::Result;
use brine_access::{Denied, Need, Principal, Rights, Via, Who};
use brine_runtime::terminal::sanitize;
use brine_wire::value::Value;
use brine_wire::{Argument, Call};

use super::Master;
use super::request::Request;
use super::runners::RUNNERS;
use crate::minions::keys::{Action, KeyState, ListedKey};

/// The functions whose users need the list of keys, from which `brine-key` selects.
const KEY_READERS: &[&str] = &["key.list_all", "key.accept", "key.reject", "key.delete"];

impl Master {
    /// What the principal may do now.
    pub(crate) fn rights(&self, principal: &Principal) -> Result<Rights> {
        self.check_credentials(principal)?;
        Ok(self.policy.get().rights(principal))
    }

    /// What a runner requires of its caller.
    pub(super) fn need_of(&self, runner: &str) -> Need {
        match RUNNERS.entries().find(|builtin| builtin.name == runner) {
            Some(builtin) => builtin.need,
            None if self.python.has_runners => Need::Named,
            // The answer is that there is no such runner.
            None => Need::Granted,
        }
    }
}

/// Returns the rights with which to execute the request.
pub(super) fn decide(
    master: &Master,
    principal: &Principal,
    request: &mut Request,
) -> Result<Rights> {
    let rights = master.rights(principal)?;
    if rights.is_empty() {
        return Err(Denied(format!("no rule is for {}", sanitize(&principal.to_string()))).into());
    }
    rule(master, request, &rights)?;
    replace_claims(principal, request);
    Ok(rights)
}

fn rule(master: &Master, request: &Request, rights: &Rights) -> Result<(), Denied> {
    match request {
        Request::Job { request, .. } => job(&request.call, rights),
        Request::ReactionJob(reaction) => job(&reaction.request.call, rights),
        // Its run has only jobs, each of which is decided again.
        Request::Rollout { call, .. } => job(call, rights),
        Request::Targets(targets) => job(&targets.call, rights),
        Request::KeyedJob(keyed) => job(&keyed.call, rights),
        Request::Run { call, .. }
        | Request::RunAsync(call)
        | Request::RunWithJid(call, _)
        | Request::StartRun(call) => rights.runner(call, master.need_of(&call.function)),
        Request::ListJobs(_) => rights.runner(&named("jobs.list_jobs"), Need::Granted),
        // Without full rights, a user gets only their own entries.
        Request::Audit(_) => Ok(()),
        // The answers are limited to the hosts that the user may see.
        Request::Preview(_) | Request::Explain(_) => Ok(()),
        // Each event is judged on its own.
        Request::Events(_) => Ok(()),
        // `JobViewer` decides, by the job's owner and its targets.
        Request::Cancel(_) => Ok(()),
        // The answers are limited to the hosts and jobs that the user may see.
        Request::Typed(_) => Ok(()),
        // Without full rights, a user has only their own runs, whose every action is decided.
        Request::Runs(_) => Ok(()),
        // Only the client that started a job knows its ticket.
        Request::Interrupt(_) => Ok(()),
        Request::ListKeys if KEY_READERS.iter().any(|name| rights.may_wheel(name)) => Ok(()),
        Request::ListKeys => rights.wheel(&named("key.list_all"), Need::Granted),
        Request::ChangeKeys(action, keys) => {
            let changes_any = rights.wheel(&named(action.function()), Need::Granted);
            match changes_any {
                Err(_) if !keys.is_empty() => {
                    keys.iter().try_for_each(|key| change_key(*action, key, rights))
                }
                decided => decided,
            }
        }
        Request::ConfirmKeys => rights.wheel(&named("key.confirm_restore"), Need::Full),
        Request::Wheel(wheel) => rights.wheel(&wheel.call, Need::Granted),
        // Its reactions are decided one by one, with the same principal.
        Request::Hook(_) => Ok(()),
    }
}

/// Refuses a call that no rule admits on any host.
pub(super) fn job(call: &Call, rights: &Rights) -> Result<(), Denied> {
    let refuse = |why: &str| Err(Denied(format!("{why} {:.100}", &*sanitize(&call.function))));
    if rights.is_barred(call) {
        refuse("publisher_acl_blacklist refuses this call of")
    } else if rights.hosts_for(call).is_none() {
        refuse("no rule admits this call of")
    } else {
        Ok(())
    }
}

/// Judges the change of one key as the wheel function's call for it, whether a rule's limits have
/// the id as a positional argument or as `match`.
fn change_key(action: Action, key: &ListedKey, rights: &Rights) -> Result<(), Denied> {
    let (mut call, id) = (named(action.function()), Argument::from(Value::from(key.id.as_str())));
    let included = match key.state {
        _ if action == Action::Delete => None,
        KeyState::Pending => None,
        KeyState::Accepted => Some("include_accepted"),
        KeyState::Rejected => Some("include_rejected"),
        KeyState::Denied => Some("include_denied"),
    };
    call.kwargs.extend(included.map(|name| (name.to_owned(), Value::from(true).into())));
    let positional = Call { args: vec![id.clone()], ..call.clone() };
    call.kwargs.push(("match".into(), id));
    rights.wheel(&positional, Need::Granted).or_else(|_| rights.wheel(&call, Need::Granted))
}

fn named(function: &str) -> Call {
    Call { function: function.into(), ..Call::default() }
}

/// Replaces what a job's request says about itself. Its user and target are recorded, and its
/// `dedup` could make a minion skip a reaction.
fn replace_claims(principal: &Principal, request: &mut Request) {
    let is_owner = matches!(principal.who, Who::Owner { .. }) && principal.via == Via::Socket;
    match request {
        Request::Job { spec, request, .. } if !is_owner || principal.token.is_some() => {
            let meta = &mut request.meta;
            (meta.user, meta.dedup) = (principal.user().into_owned(), None);
            (meta.tgt, meta.tgt_type) = (spec.text.clone(), spec.kind.to_string());
        }
        Request::ReactionJob(job) => job.request.meta.user = principal.user().into_owned(),
        _ => {}
    }
}
