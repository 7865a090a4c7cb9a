//! Turns a webhook into an event that says who sent it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_access::Principal;
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::{ReplySink, TooLarge, Unavailable};
use brine_wire::limits;
use brine_wire::minion::events::{EventKey, check_tag};
use brine_wire::minion::reactions::ReactionKey;
use brine_wire::value::{Map, Value, json, text, to_value};

use super::Master;
use crate::audit::{Actor, Entry, Kind};
use crate::automation::reactor::HOOK_TAG;
use crate::cluster::membership::View;

/// The largest event. It holds the body twice: as text, and parsed.
const MAX_EVENT_BYTES: usize = 4 << 20;

/// If a leader fails between logging a hook and passing it on, the next one logs the retry too.
/// Within the same period of this length, the two events get one reaction key.
const REACTION_PERIOD: Duration = Duration::from_secs(10 * 60);

#[derive(Debug)]
pub(crate) struct Hook {
    /// What follows `salt/netapi/hook/` in the tag. It may be empty.
    pub(crate) path: String,
    pub(crate) body: String,
    pub(crate) post: Value,
    /// Without credentials.
    pub(crate) headers: Map,
    /// One sender's hooks with the same key are one event.
    pub(crate) key: Option<String>,
}

/// Logs the hook's event, and replies once it is durable.
pub(super) async fn publish(
    Hook { path, body, post, headers, key }: Hook,
    master: &Master,
    mut principal: Principal,
    sink: ReplySink,
) -> Result<()> {
    let tag = if path.is_empty() { HOOK_TAG.into() } else { format!("{HOOK_TAG}/{path}") };
    check_tag(&tag).map_err(|why| UsageError(why.to_string()))?;
    let is_old = |view: &View| view.others().into_iter().find(|(_, store)| view.runs_v0_1(*store));
    if let Some((member, _)) = master.cluster.with_view(is_old) {
        bail!(Unavailable(format!("upgrade {member} first: it cannot limit a hook's reactions")));
    }
    let entry = Entry::new(Actor::from(&principal), Kind::Hook, "hook").target(&tag);

    // The reactions must outlast a session that signs out at once, but not a revoked program.
    principal.token.take_if(|token| token.name.is_none());
    let sender = principal.account();
    let key = key.map(|key| EventKey::new(&format!("hook\n{sender}\n{key}")));
    let mut data = json!({"user": principal.user(), "sender": sender});
    (data["body"], data["post"], data["headers"]) = (body.into(), post, headers.into());
    data["principal"] = to_value(&principal)?;
    if let Some(key) = key {
        let period = REACTION_PERIOD.as_micros() as u64;
        let began = Duration::from_micros(Timestamp::now().0 / period * period);
        data["reaction_key"] = ReactionKey::first_at(began).derive(key.0).to_string().into();
    }
    ensure!(data.depth() <= limits::DEPTH, UsageError("the body is nested too deeply".into()));
    ensure!(
        text::encode(&data).len() <= MAX_EVENT_BYTES,
        TooLarge("the hook's event would be larger than 4 MiB".into())
    );
    // What a hook causes is audited as an action. A flood of hooks must not evict that.
    master.audit.record(entry.read_only()).await?;
    master.events.log_hook(&master.cluster, tag, data, key).await?;
    sink.send(()).await
}
