//! What the audit log records about one action. An entry is masked and bounded when it is built.

use std::fmt::Display;
use std::net::IpAddr;

use brine_access::{Principal, Via, Who};
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, text};
use serde::{Deserialize, Serialize};

use super::masking::{masked_arguments, masked_text};

const MAX_NAME_BYTES: usize = 256;
const MAX_TEXT_BYTES: usize = 2 << 10;
const MAX_ARGUMENT_BYTES: usize = 8 << 10;

/// The size of a value, excluding its text.
const VALUE_OVERHEAD: usize = 8;

/// Stands for what did not fit.
const CUT: &str = "...";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Job,
    Runner,
    Wheel,
    Key,
    SignIn,
    SignOut,
    Hook,
    Request,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Job => "job",
            Self::Runner => "runner",
            Self::Wheel => "wheel",
            Self::Key => "key",
            Self::SignIn => "sign-in",
            Self::SignOut => "sign-out",
            Self::Hook => "hook",
            Self::Request => "request",
        }
    }
}

/// The parts of the log. Each has its own size limit, so a flood in one removes nothing from
/// another. The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Budget {
    Actions = 0,
    Refusals = 1,
    Reads = 2,
    Strangers = 3,
}

impl Budget {
    pub(super) const ALL: [Self; 4] = [Self::Actions, Self::Refusals, Self::Reads, Self::Strangers];

    pub(super) fn share_of(self, bytes: u64) -> u64 {
        bytes / 8 * if self == Self::Actions { 5 } else { 1 }
    }
}

/// Who acted, how, and from where.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Actor {
    pub(super) user: String,
    pub(super) via: String,
    pub(super) eauth: Option<String>,
    /// An address, a uid, or the file of a reactor's rule.
    pub(super) from: Option<String>,
    /// The account, or that of a token's creator. Empty for a stranger.
    pub(super) account: String,
    /// The account of a program's token.
    pub(super) token: Option<String>,
    /// Root, or the daemon's own user, on the socket.
    #[serde(skip)]
    pub(super) is_owner: bool,
}

impl Actor {
    /// Someone who is not authenticated, under the name that they gave.
    pub(crate) fn stranger(claimed_name: &str, via: &str, from: Option<IpAddr>) -> Self {
        let (user, from) = (cut(claimed_name, MAX_NAME_BYTES), from.map(|it| it.to_string()));
        Self { user, via: via.into(), from, ..Self::default() }
    }

    /// The master itself, following a setting.
    pub(crate) fn master(setting: &str, from: Option<String>) -> Self {
        let name = || "master".to_owned();
        Self { user: name(), via: setting.into(), from, account: name(), ..Self::default() }
    }
}

impl From<&Principal> for Actor {
    fn from(principal: &Principal) -> Self {
        let who = &principal.who;
        let from = match who {
            Who::Reactor { rule } => rule.clone(),
            _ => principal.from.to_string(),
        };
        let account = if *who == Who::Stranger { String::new() } else { who.account() };
        let token = Some(principal.account()).filter(|it| *it != who.account());
        Self {
            user: cut(&principal.user(), MAX_NAME_BYTES),
            via: principal.via.as_str().into(),
            eauth: if let Who::User { eauth, .. } = who { Some(eauth.clone()) } else { None },
            from: Some(cut(&from, MAX_NAME_BYTES)).filter(|it| !it.is_empty()),
            account,
            is_owner: matches!(who, Who::Owner { .. }) && principal.via == Via::Socket,
            token,
        }
    }
}

/// This is stored and replicated, so a new field needs a default.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// In microseconds since 1970. With the random `id`, it identifies the entry on every member.
    pub(super) time: u64,
    pub(super) id: u64,
    /// The member that wrote it.
    pub(super) master: String,
    pub(super) actor: Actor,
    pub(super) kind: String,
    pub(super) fun: String,
    pub(super) tgt: Option<String>,
    /// A list in JSON.
    pub(super) arg: Option<String>,
    pub(super) jid: Option<Jid>,
    pub(super) detail: Option<String>,
    /// Why it was refused.
    pub(super) refusal: Option<String>,
    pub(super) is_read: bool,
    /// How many attempts it stands for.
    pub(super) count: u64,
}

impl Entry {
    pub(crate) fn new(actor: Actor, kind: Kind, fun: &str) -> Self {
        let (kind, fun) = (kind.name().into(), cut(fun, MAX_NAME_BYTES));
        Self { actor, kind, fun, count: 1, ..Self::default() }
    }

    pub(crate) fn of_call(actor: Actor, kind: Kind, call: &Call) -> Self {
        let mut arguments = Value::Array(masked_arguments(call));
        let mut room = MAX_ARGUMENT_BYTES;
        shorten(&mut arguments, &mut room);
        Self { arg: Some(text::encode(&arguments)), ..Self::new(actor, kind, &call.function) }
    }

    pub(crate) fn target(self, tgt: &str) -> Self {
        Self { tgt: Some(shown(tgt)), ..self }
    }

    pub(crate) fn jid(self, jid: Jid) -> Self {
        Self { jid: Some(jid), ..self }
    }

    pub(crate) fn detail(self, text: impl Display) -> Self {
        Self { detail: Some(shown(&text.to_string())), ..self }
    }

    pub(crate) fn refused(self, reason: impl Display) -> Self {
        Self { refusal: Some(shown(&format!("{reason:#}"))), ..self }
    }

    /// Marks an action that changes nothing, and that a monitor may repeat.
    pub(crate) fn read_only(self) -> Self {
        Self { is_read: true, ..self }
    }

    pub(super) fn key(&self) -> (u64, u64) {
        (self.time, self.id)
    }

    pub(super) fn budget(&self) -> Budget {
        match self {
            _ if self.actor.account.is_empty() => Budget::Strangers,
            Self { refusal: Some(_), .. } => Budget::Refusals,
            Self { is_read: true, .. } => Budget::Reads,
            _ => Budget::Actions,
        }
    }

    /// Whether root may do this even if it cannot be recorded, to examine and repair a master whose
    /// disk is full, or to lock someone out.
    pub(super) fn is_repair(&self) -> bool {
        const REPAIRS: [&str; 4] = ["backup.", "cluster.", "jobs.cancel", "token.revoke"];
        let is_repair_runner = self.kind == Kind::Runner.name()
            && REPAIRS.iter().any(|prefix| self.fun.starts_with(prefix));
        self.actor.is_owner && (self.is_read || self.kind == Kind::Key.name() || is_repair_runner)
    }
}

fn shown(text: &str) -> String {
    cut(&masked_text(text), MAX_TEXT_BYTES)
}

fn cut(text: &str, bytes: usize) -> String {
    match text.len() <= bytes {
        true => text.to_owned(),
        false => format!("{}{CUT}", &text[..text.floor_char_boundary(bytes)]),
    }
}

/// Drops what does not fit in `room` bytes. No text takes it all, so later arguments still show.
fn shorten(value: &mut Value, room: &mut usize) {
    *room = room.saturating_sub(VALUE_OVERHEAD);
    match value {
        Value::String(text) => {
            *text = cut(text, *room - *room / 4);
            *room = room.saturating_sub(text.len());
        }
        Value::Array(items) => {
            let count = items.len();
            items.retain_mut(|item| (*room > 0).then(|| shorten(item, room)).is_some());
            if items.len() < count {
                items.push(CUT.into());
            }
        }
        Value::Object(entries) => {
            let count = entries.len();
            entries.retain(|key, item| {
                let Some(left) = room.checked_sub(key.as_str().len() + 1) else { return false };
                *room = left;
                shorten(item, room);
                true
            });
            if entries.len() < count {
                entries.insert(CUT, CUT.into());
            }
        }
        Value::Number(_) => match value.to_string().len() {
            digits if digits > MAX_NAME_BYTES => *value = CUT.into(),
            digits => *room = room.saturating_sub(digits),
        },
        Value::Null | Value::Bool(_) => {}
    }
}
