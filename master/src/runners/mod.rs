//! The functions of `brine-run`, a file for each family.

mod cluster;
mod git;
mod jobs;
mod listing;
mod lossless;
mod manage;
mod operation;
mod pillar;
mod plan;
mod reactor;
mod resource;
mod state;

use anyhow::Result;
use brine_common::cli::UsageError;
use brine_common::control::Outlet;
use brine_common::function::{Entry, Table};
use brine_common::output::LargeMap;
use brine_common::service::blocking;
use brine_wire::Call;
use brine_wire::value::{Value, to_value};
use serde::{Deserialize, Serialize};

pub(crate) use self::lossless::Lossless;
use crate::inquiry::PIECE_BYTES;
use crate::service::Master;

pub(crate) const RUNNERS: Table<Run, ()> = Table(&[
    cluster::RUNNERS,
    git::RUNNERS,
    jobs::RUNNERS,
    manage::RUNNERS,
    operation::RUNNERS,
    pillar::RUNNERS,
    plan::RUNNERS,
    reactor::RUNNERS,
    resource::RUNNERS,
    state::RUNNERS,
]);

type Runner = Entry<Run, ()>;

/// What a runner runs in.
pub(crate) struct Run {
    master: Master,
    outlet: Outlet,
    /// The user passed `--out=json`, which a runner that writes its own lines should heed.
    wants_json: bool,
}

/// A part of a runner's answer. An answer is one `Value`, or any number of one of the others.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Piece {
    Value(Lossless),
    /// Some entries of a map that is too large to hold.
    Entries(Vec<(String, Lossless)>),
    /// Lines that are ready for the terminal.
    Text(String),
}

impl Run {
    async fn answer(&self, value: impl Serialize) -> Result<()> {
        self.outlet.send(Piece::Value(Lossless(to_value(value)?))).await
    }

    /// Answers with a map of any size, which `fill` gives off the I/O threads.
    async fn answer_entries<T: Send + 'static>(
        &self,
        fill: impl FnOnce(&mut Entries) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut entries = Entries { outlet: self.outlet.clone(), unsent: Vec::new(), bytes: 0 };
        blocking(move || fill(&mut entries).and_then(|filled| entries.send().map(|()| filled)))
            .await
    }
}

struct Entries {
    outlet: Outlet,
    unsent: Vec<(String, Lossless)>,
    bytes: usize,
}

impl Entries {
    fn add(&mut self, key: String, value: Value) -> Result<()> {
        self.bytes += LargeMap::entry_bytes(&key, &value);
        self.unsent.push((key, Lossless(value)));
        if self.bytes < PIECE_BYTES { Ok(()) } else { self.send() }
    }

    fn send(&mut self) -> Result<()> {
        self.bytes = 0;
        self.outlet.send_blocking(Piece::Entries(std::mem::take(&mut self.unsent)))
    }
}

pub(crate) async fn run(
    call: &Call,
    wants_json: bool,
    master: Master,
    outlet: Outlet,
) -> Result<()> {
    RUNNERS
        .start(call, Run { master, outlet, wants_json })
        .map_err(|error| UsageError(format!("{error:#}")))?
        .await
}
