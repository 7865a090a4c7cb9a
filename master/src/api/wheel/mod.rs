//! Runs Salt's wheel functions, and publishes their events.

mod keys;
mod settings;

use anyhow::Result;
use brine_access::{Principal, Rights};
use brine_runtime::cli::UsageError;
use brine_runtime::ipc::ReplySink;
use brine_wire::value::{Value, json, text};
use brine_wire::{Call, PublicKey};

pub(crate) use self::settings::PublicSettings;
use super::Master;
use super::runners::{Lossless, ReplyItem};
use crate::audit::{Actor, Entry, Kind, masked_arguments};
use crate::automation::wheel::Operation;
pub(crate) use crate::automation::wheel::WheelCall;

/// The largest return that is included in an event.
const MAX_RETURN_BYTES: usize = 512 << 10;

struct Wheel<'a> {
    call: &'a Call,
    master: &'a Master,
    principal: &'a Principal,
    rights: &'a Rights,
    sink: &'a ReplySink,
}

/// Runs a call that the rules have admitted, and replies with its return.
pub(super) async fn run(
    wheel: WheelCall,
    master: &Master,
    principal: &Principal,
    rights: &Rights,
    sink: ReplySink,
) -> Result<()> {
    let operation = wheel.parse().map_err(|why| UsageError(format!("{why:#}")))?;
    // A change of a key is audited where it is made.
    if !matches!(operation, Operation::Change(..) | Operation::GenerateAccepted { .. }) {
        let entry = Entry::of_call(Actor::from(principal), Kind::Wheel, &wheel.call);
        master.audit.record(entry.jid(wheel.jid).read_only()).await?;
    }

    // These returns hold a secret key, or what not every reader of the event may see.
    let is_publishable = !matches!(
        operation,
        Operation::Settings | Operation::Generate | Operation::GenerateAccepted { .. }
    );
    let mut event = wheel.header(&principal.user());
    event["account"] = principal.account().into();
    event["fun_args"] = masked_arguments(&wheel.call).into_iter().collect();
    if let Some(depth) = principal.reaction_depth {
        event["reaction_depth"] = u64::from(depth).into();
    }
    master.events.publish(format!("{}/new", wheel.tag()), event.clone());
    let outcome = Wheel { call: &wheel.call, master, principal, rights, sink: &sink }
        .execute(operation)
        .await;
    event["success"] = outcome.is_ok().into();
    event["return"] = match &outcome {
        Ok(value) if is_publishable && text::encode(value).len() <= MAX_RETURN_BYTES => {
            value.clone()
        }
        Ok(_) => "VALUE_TRIMMED".into(),
        Err(error) => format!("{error:#}").into(),
    };
    master.events.publish(format!("{}/ret", wheel.tag()), event);
    sink.send(ReplyItem::Value(Lossless(outcome?))).await
}

impl Wheel<'_> {
    async fn execute(&self, operation: Operation) -> Result<Value> {
        match operation {
            Operation::Settings => Ok(self.master.public_settings.get().shown(self.sees_all_ids())),
            Operation::Connected => self.connected().await,
            Operation::ListAll => self.list_all().await,
            Operation::List(state) => self.list(state).await,
            Operation::Match(selection) => self.matching_ids(&selection).await,
            Operation::Print(selection) => self.print(&selection).await,
            Operation::PrintMaster => self.master_key(PublicKey::to_string),
            Operation::Finger(selection) => self.finger(&selection).await,
            Operation::FingerMaster => self.master_key(PublicKey::fingerprint),
            Operation::Change(action, selection, included) => {
                self.change(action, &selection, included).await
            }
            Operation::Generate => Ok(keys::generate().1),
            Operation::GenerateAccepted { id, force } => self.generate_accepted(id, force).await,
        }
    }

    /// Whether the caller can learn every minion's id anyway.
    fn sees_all_ids(&self) -> bool {
        self.rights.may_wheel("key.list_all") || self.rights.reach().is_all()
    }

    async fn connected(&self) -> Result<Value> {
        let Master { keys, connections, .. } = self.master;
        let accepted = keys.accepted();
        let reach = self.master.resolver.hosts_among(&self.rights.reach()).await?;
        let sees_all = self.sees_all_ids();
        let shown = accepted.iter().filter(|id| sees_all || reach.contains(id));
        Ok(json!(Vec::from_iter(shown.filter(|id| connections.instance(id).is_some()))))
    }
}

impl WheelCall {
    pub(crate) fn tag(&self) -> String {
        format!("salt/wheel/{}", self.jid)
    }

    /// salt-api's answer to the call.
    pub(crate) fn outcome(&self, user: &str, result: Result<Value, String>) -> Value {
        let mut data = self.header(user);
        let stamp = jiff::Timestamp::now().display_with_offset(jiff::tz::Offset::UTC);
        data["_stamp"] = format!("{stamp:.6}").into();
        data["success"] = result.is_ok().into();
        data["return"] = result.unwrap_or_else(Value::from);
        json!({"tag": self.tag(), "data": data})
    }

    fn header(&self, user: &str) -> Value {
        let fun = format!("wheel.{}", self.call.function);
        json!({"fun": fun, "jid": self.jid.to_string(), "user": user, "tag": self.tag()})
    }
}
