//! What a run needs from its master, apart from the journal.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_matchers::Nodegroups;
use brine_sls::pillar::Subject;
use brine_sls::render::Gpg;
use brine_sls::settings::TreeSettings;
use brine_sls::tree::Tree;
use brine_wire::Call;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value};

use crate::fleet::Fleet;

brine_runtime::settings! {
    pub struct OrchestrationSettings {
        /// Let an orchestration run any state, command or function on the master's own host, through
        /// brine-call. This is only for users with full rights, and for the reactor.
        orchestrate_local_states: bool = false,
        /// End an orchestration at the first step that fails.
        failhard: bool = false,
    }
}

/// How far the master trusts the principal of a run, at this moment.
#[derive(Clone, Copy)]
pub struct Trust {
    pub has_full_rights: bool,
    /// It may read every host's pillar.
    pub sees_pillar: bool,
    /// The run's arguments may have come from a minion, a hook or a user with limited rights.
    pub has_untrusted_arguments: bool,
}

#[derive(Clone, Copy)]
pub enum ActionKind {
    Job,
    Runner,
    Wheel,
}

pub enum LogEntry {
    Event {
        /// The minion that sent it. `None` for a master's event.
        sender: Option<String>,
        body: Value,
    },
    /// Events were lost.
    Gap,
}

/// Reads the event log from the start of a run.
pub trait EventReader {
    /// The next entries, or none if there are none within `patience`. The limit applies only once
    /// the reader has caught up.
    fn next(&mut self, patience: Duration) -> Result<Vec<LogEntry>>;

    /// Whether it has read what the log had when it was opened.
    fn has_caught_up(&self) -> bool;
}

/// The master, for one run: with the run's principal and commits. Every method may block.
pub trait Host: Send + Sync {
    /// The master's `id`, or else its host's name followed by `_master`.
    fn id(&self) -> &str;

    fn settings(&self) -> &OrchestrationSettings;

    fn trust(&self) -> Result<Trust>;

    /// Fails if no rule admits the call on any target.
    fn admit(&self, kind: ActionKind, call: &Call) -> Result<()>;

    /// The file environments, each with its commits.
    fn environments(&self) -> Result<Vec<(String, Revision)>>;

    fn files(&self, environment: &str) -> Result<Arc<dyn Tree>>;

    fn tree_settings(&self) -> TreeSettings;

    fn gpg(&self) -> Gpg;

    fn nodegroups(&self) -> Arc<Nodegroups>;

    fn pillar(&self, subject: Subject) -> Result<Map>;

    /// A private directory for `brine-call`.
    fn local_dir(&self) -> PathBuf;

    /// Calls a runner outside the journal.
    fn runner(&self, call: &Call) -> Result<Value>;

    /// Calls a wheel function outside the journal.
    fn wheel(&self, call: &Call) -> Result<Value>;

    /// Runs a job outside the journal, and returns each target's `ret` and `retcode`. `call` has the
    /// arguments of `saltutil.cmd`.
    fn job(&self, call: &Call) -> Result<Value>;

    fn fleet(&self) -> &dyn Fleet;

    /// Whether a key is accepted for this id.
    fn is_minion(&self, id: &str) -> bool;

    /// Publishes `salt/run/JID/args`, with `fields` and the call's arguments without their secrets.
    fn publish_arguments(&self, fields: Value, call: &Call);

    /// Publishes the result of a step that has `fire_event`.
    fn publish_result(&self, name: &str, result: &Value);

    /// Notes the run's start in the event log of every member.
    fn mark_start(&self) -> Result<()>;

    /// The events whose tags match a glob, and that the principal may see.
    fn events(&self, tags: &str) -> Result<Box<dyn EventReader + '_>>;
}
