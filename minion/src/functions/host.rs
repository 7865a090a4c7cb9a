//! What a function runs in: the service, or a one-shot call that may have a service beside it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_common::control::{NotRunning, Replies};
use brine_common::service::blocking;
use brine_common::transport::Sender;
use brine_wire::{Call, ToMaster};

use super::Return;
use crate::config::Config;
use crate::service::Minion;

#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) config: Arc<Config>,
    pub(crate) process: Process,
    pub(crate) origin: Origin,
    /// The call that is being run.
    call: Arc<Call>,
}

#[derive(Clone)]
pub(crate) enum Process {
    Service(Minion),
    OneShot {
        /// `--local`: no master may be contacted.
        local: bool,
        /// `--timeout`: how long to wait for a silent master.
        timeout: Duration,
    },
}

/// Who asked for the function.
#[derive(Clone)]
pub(crate) enum Origin {
    /// `brine-call`.
    Call,
    /// A master's job, with the session that it came by.
    Job(Sender<ToMaster>),
    /// The minion itself, as when it fills the mine.
    Itself,
}

impl Host {
    pub(crate) fn service(minion: Minion, origin: Origin) -> Self {
        Self {
            config: minion.config.clone(),
            process: Process::Service(minion),
            origin,
            call: Arc::default(),
        }
    }

    pub(crate) fn one_shot(config: Arc<Config>, local: bool, timeout: Duration) -> Self {
        Self {
            config,
            process: Process::OneShot { local, timeout },
            origin: Origin::Call,
            call: Arc::default(),
        }
    }

    pub(super) fn for_call(self, call: &Call) -> Self {
        Self { call: Arc::new(call.clone()), ..self }
    }

    /// For a function that needs the service's state: has the service that runs beside this
    /// one-shot call run the same call. `None` if this is the service, or if there is none.
    pub(super) async fn ask_service(&self) -> Result<Option<Return>> {
        let Process::OneShot { .. } = self.process else { return Ok(None) };
        let (config, call) = (self.config.clone(), self.call.clone());
        blocking(move || match Replies::ask("brine-minion", &config.paths.sockets, &call) {
            Err(error) if error.is::<NotRunning>() => Ok(None),
            replies => replies?.only_item().map(Some),
        })
        .await
    }
}
