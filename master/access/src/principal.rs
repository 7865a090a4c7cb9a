//! The identity of a request's sender.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Perms;

/// Who asks, and how. It holds no rights: those are looked up for each request.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Principal {
    pub who: Who,
    pub via: Via,
    pub from: Origin,
    /// The session or program's token that was presented.
    pub token: Option<TokenRef>,
    /// The `perms` of a program's token or a hook. Each must admit a request too.
    pub limits: Vec<Perms>,
    /// The length of the chain of reactions that led to the request. Its events carry it on, so that
    /// the reactor can end a loop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reaction_depth: Option<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Who {
    /// Root or the daemon's own user, on the socket. Under sudo the name is `sudo_NAME`.
    Owner {
        name: String,
    },
    /// Another user of the master's host, whose rules are in `publisher_acl`.
    Local {
        name: String,
        groups: Vec<String>,
    },
    /// A user of a source in `external_auth`.
    User {
        name: String,
        eauth: String,
        groups: Vec<String>,
    },
    /// A rule of the reactor, named by its file.
    Reactor {
        rule: String,
    },
    /// The code of a minion's pillar.
    Pillar,
    /// A webhook that the settings define.
    Hook {
        name: String,
    },
    Stranger,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Via {
    Socket,
    Http,
    Console,
    Reactor,
    Hook,
    Run,
    Pillar,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Origin {
    /// The master's own process.
    Master,
    Uid(u32),
    Address(IpAddr),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TokenRef {
    /// Not a secret.
    pub id: String,
    /// The name of a program's token. `None` for a session.
    pub name: Option<String>,
}

impl Principal {
    pub fn new(who: Who, via: Via, from: Origin) -> Self {
        Self { who, via, from, token: None, limits: Vec::new(), reaction_depth: None }
    }

    pub fn reactor(rule: String) -> Self {
        Self::new(Who::Reactor { rule }, Via::Reactor, Origin::Master)
    }

    pub fn pillar() -> Self {
        Self::new(Who::Pillar, Via::Pillar, Origin::Master)
    }

    pub fn stranger(via: Via, from: Origin) -> Self {
        Self::new(Who::Stranger, via, from)
    }

    /// The name to show in jobs, events and the audit log. Users of two sources may share one.
    pub fn user(&self) -> Cow<'_, str> {
        match (&self.token, &self.who) {
            (Some(TokenRef { name: Some(name), .. }), _) => format!("token:{name}").into(),
            (_, Who::Hook { name }) => format!("hook:{name}").into(),
            (_, who) => who.name().into(),
        }
    }

    /// Identifies the owner of a job. A program's token is an account of its own.
    pub fn account(&self) -> String {
        match &self.token {
            Some(TokenRef { id, name: Some(_) }) => format!("token:{id}"),
            _ => self.who.account(),
        }
    }
}

impl Who {
    pub fn name(&self) -> &str {
        match self {
            Self::Owner { name }
            | Self::Local { name, .. }
            | Self::User { name, .. }
            | Self::Hook { name } => name,
            // As in Salt.
            Self::Reactor { .. } => "Reactor",
            Self::Pillar => "Pillar",
            Self::Stranger => "",
        }
    }

    /// The name with its source, which no other user has.
    pub fn account(&self) -> String {
        match self {
            Self::Owner { name } | Self::Local { name, .. } => format!("local:{name}"),
            Self::User { name, eauth, .. } => format!("{eauth}:{name}"),
            Self::Hook { name } => format!("hook:{name}"),
            Self::Reactor { .. } => "reactor".into(),
            Self::Pillar => "pillar".into(),
            Self::Stranger => "stranger".into(),
        }
    }
}

impl Via {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Socket => "socket",
            Self::Http => "http",
            Self::Console => "console",
            Self::Reactor => "reactor",
            Self::Hook => "hook",
            Self::Run => "run",
            Self::Pillar => "pillar",
        }
    }
}

impl fmt::Display for Via {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Master => Ok(()),
            Self::Uid(uid) => write!(f, "uid {uid}"),
            Self::Address(address) => write!(f, "{address}"),
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.who {
            Who::Reactor { rule } => write!(f, "the reactor's rule {rule}"),
            Who::Pillar => f.write_str("a pillar's code"),
            Who::Stranger => f.write_str("a stranger"),
            _ => f.write_str(&self.user()),
        }
    }
}
