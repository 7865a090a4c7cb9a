//! The runners: the functions of `brine-run`. To add a module, write a file that defines `RUNNERS`,
//! and add its name to `runner_modules!`.

mod layout;
mod listing;
mod lossless;
mod table;

use anyhow::Result;
use brine_access::{Need, Principal, Rights};
use brine_runtime::cli::UsageError;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::ReplySink;
use brine_runtime::output::LargeMap;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, to_value};
use serde::{Deserialize, Serialize};

pub(crate) use self::lossless::Lossless;
use self::table::{Runner, Runners};
use super::Master;
use crate::jobs::JobViewer;
use crate::query::fleet::{Admitted, PIECE_BYTES};

/// Declares each module, and collects its `RUNNERS` in the table. rustfmt does not follow these
/// declarations, so name the files to it.
macro_rules! runner_modules {
    ($($module:ident,)*) => {
        $(mod $module;)*

        pub(crate) const RUNNERS: Runners = Runners(&[$($module::RUNNERS),*]);
    };
}

runner_modules! {
    audit,
    auth,
    changes,
    cluster,
    custom,
    git,
    job_lists,
    jobs,
    manage,
    mine,
    operation,
    pillar,
    plan,
    reactor,
    resource,
    runs,
    salt,
    saltutil,
    show_orchestration,
    sql,
    state,
    test,
    token,
    wheel,
}

pub(crate) struct RunnerContext {
    /// Its resolver is limited to what the caller may see.
    master: Master,
    principal: Principal,
    rights: Rights,
    jid: Jid,
    sink: ReplySink,
    /// The user passed `--out=json`. A runner that formats its own text should honour this.
    wants_json: bool,
}

/// One item of a runner's reply. A reply is a single `Value`, any number of `Entries`, or any
/// number of `Text`s.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ReplyItem {
    Value(Lossless),
    /// Some entries of a map that is too large to hold in memory.
    Entries(Vec<(String, Lossless)>),
    /// Lines formatted for the terminal.
    Text(String),
    /// Comes before entries that are returns of this function, which selects the default format.
    ReturnsOf(String),
}

impl RunnerContext {
    /// The job cache, as the caller sees it.
    fn job_viewer(&self) -> JobViewer {
        JobViewer::new(&self.principal, &self.rights, &self.master.resolver, &self.master.jobs)
    }

    /// The hosts and resources that the caller sees. Warns if there can be none.
    async fn reach(&self) -> Result<Admitted> {
        self.master.resolver.warn_if_no_reach(&self.sink).await?;
        self.master.resolver.hosts().await
    }

    async fn reply(&self, value: impl Serialize) -> Result<()> {
        self.sink.send(ReplyItem::Value(Lossless(to_value(value)?))).await
    }

    /// Streams a map of any size. `fill` produces the entries on a blocking thread.
    async fn reply_with_map<T: Send + 'static>(
        &self,
        fill: impl FnOnce(&mut MapWriter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut entries = MapWriter { sink: self.sink.clone(), unsent: Vec::new(), bytes: 0 };
        blocking(move || fill(&mut entries).and_then(|filled| entries.send().map(|()| filled)))
            .await
    }
}

struct MapWriter {
    sink: ReplySink,
    unsent: Vec<(String, Lossless)>,
    bytes: usize,
}

impl MapWriter {
    fn add(&mut self, key: String, value: Value) -> Result<()> {
        self.bytes += LargeMap::entry_bytes(&key, &value);
        self.unsent.push((key, Lossless(value)));
        if self.bytes < PIECE_BYTES { Ok(()) } else { self.send() }
    }

    fn send(&mut self) -> Result<()> {
        self.bytes = 0;
        self.sink.send_blocking(ReplyItem::Entries(std::mem::take(&mut self.unsent)))
    }
}

pub(crate) async fn run(
    (call, jid): (&Call, Jid),
    wants_json: bool,
    mut master: Master,
    (principal, rights): (Principal, Rights),
    sink: ReplySink,
) -> Result<()> {
    master.resolver = master.resolver.limited_to(&rights);
    let context = RunnerContext { master, principal, rights, jid, sink, wants_json };
    if custom::try_run(call, &context).await? {
        return Ok(());
    }
    RUNNERS.start(call, context).map_err(|error| UsageError(format!("{error:#}")))?.await
}

pub(crate) fn exists(name: &str) -> bool {
    RUNNERS.entries().any(|runner| runner.name == name)
}
