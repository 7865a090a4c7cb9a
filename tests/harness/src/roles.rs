//! The clients of a master and of a minion.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};

use serde_json::Value;

use crate::{Daemon, Outcome, wait_until};

pub struct Master(pub(crate) Daemon);

impl Master {
    /// Where minions connect.
    pub fn address(&self) -> SocketAddr {
        let host = self.setting("interface").as_str().and_then(|host| host.parse().ok());
        let port = self.setting("ret_port").as_u64();
        SocketAddr::new(host.expect("it has an interface"), port.expect("it has a port") as u16)
    }

    /// Where peers connect.
    pub fn peer_address(&self) -> SocketAddr {
        let port = self.setting("cluster_pool_port").as_u64().expect("it is in a cluster");
        SocketAddr::new(self.address().ip(), port as u16)
    }

    pub fn brine(&self, arguments: &[&str]) -> Outcome {
        self.client("brine", arguments)
    }

    pub fn key(&self, arguments: &[&str]) -> Outcome {
        self.client("brine-key", arguments)
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        self.client("brine-run", arguments)
    }

    /// Calls a runner, asserts success, and returns the result.
    #[track_caller]
    pub fn answer(&self, arguments: &[&str]) -> Value {
        self.run(&[&["--out=json"], arguments].concat()).ok().json()
    }

    /// Runs a job, asserts success, and returns the results by id.
    #[track_caller]
    pub fn job(&self, arguments: &[&str]) -> Value {
        self.brine(&[&["--static", "--out=json"], arguments].concat()).ok().json()
    }

    /// The ids that a target selects. `arguments` are the target and its flags.
    #[track_caller]
    pub fn preview(&self, arguments: &[&str]) -> Vec<String> {
        let ids =
            self.brine(&[&["--preview-target", "--out=json"], arguments].concat()).ok().json();
        serde_json::from_value(ids).expect("a preview is a list of ids")
    }

    /// The tag and body of each event in the log whose tag matches the glob.
    #[track_caller]
    pub fn events(&self, glob: &str) -> Vec<(String, Value)> {
        let lines = self.run(&["state.event", glob, "since=0", "follow=False"]).ok().stdout;
        let events =
            lines.lines().map(|line| line.split_once('\t').expect("a tab follows the tag"));
        events
            .map(|(tag, body)| {
                (tag.to_owned(), serde_json::from_str(body).expect("a body is JSON"))
            })
            .collect()
    }

    /// Polls a runner until its result satisfies `passes`, and returns that result.
    #[track_caller]
    pub fn wait_for_answer(&self, arguments: &[&str], passes: impl Fn(&Value) -> bool) -> Value {
        let mut answer = Value::Null;
        wait_until(&format!("{}'s answer to {arguments:?}", self.id()), || {
            answer = self.answer(arguments);
            passes(&answer)
        });
        answer
    }

    /// Waits until `resource.count` returns exactly `counts`.
    #[track_caller]
    pub fn wait_for_count(&self, counts: Value) {
        self.wait_for_answer(&["resource.count"], |answer| *answer == counts);
    }
}

pub struct Minion(pub(crate) Daemon);

impl Minion {
    pub fn call(&self, arguments: &[&str]) -> Outcome {
        self.client("brine-call", arguments)
    }

    /// Runs `brine-call`, asserts success, and returns the result.
    #[track_caller]
    pub fn answer(&self, arguments: &[&str]) -> Value {
        self.call(&[&["--out=json"], arguments].concat()).ok().json()["local"].take()
    }
}

macro_rules! is_a_daemon {
    ($($role:ty),*) => {$(
        impl Deref for $role {
            type Target = Daemon;

            fn deref(&self) -> &Daemon {
                &self.0
            }
        }

        impl DerefMut for $role {
            fn deref_mut(&mut self) -> &mut Daemon {
                &mut self.0
            }
        }
    )*};
}
is_a_daemon!(Master, Minion);
