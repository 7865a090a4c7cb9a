//! The requests that local clients send to the master, and their dispatch to its components.

use anyhow::Result;
use brine_matchers::TargetSpec;
use brine_runtime::config::{Paths, Settings};
use brine_runtime::ipc::{Replies, ReplySink};
use brine_wire::{Call, PublicKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::runners;
use crate::jobs;
use crate::minions::keys::{self, Action, ListedKey};
use crate::query::fleet;
use crate::server::Master;

/// A client's request. Each variant documents the items of its reply.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) enum Request {
    /// One [`KeyList`].
    ListKeys,
    /// One list of the [`ListedKey`]s that were changed.
    ChangeKeys(Action, Vec<ListedKey>),
    /// One `()`.
    ConfirmKeys,
    /// [`runners::ReplyItem`]s.
    Run { call: Call, wants_json: bool },
    /// Strings, each holding several newline-terminated labels.
    Preview(TargetSpec),
    /// One list of [`fleet::Explanation`]s.
    Explain(TargetSpec),
    /// [`jobs::Progress`] items. Without a ticket, the reply ends once the job has started.
    Job {
        spec: TargetSpec,
        #[serde(rename = "wish")]
        request: Box<jobs::JobRequest>,
        ticket: Option<jobs::Ticket>,
    },
    /// One [`jobs::CancelledJob`].
    Interrupt(jobs::Ticket),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct KeyList {
    /// `None` until the cluster has been bootstrapped.
    pub(crate) master: Option<PublicKey>,
    pub(crate) minions: Vec<ListedKey>,
    #[serde(default)]
    pub(crate) needs_confirmation: bool,
}

impl Request {
    /// Sends the request from a client to the local master that `settings` describe.
    pub(crate) fn send<Item: DeserializeOwned>(
        &self,
        settings: &Settings,
    ) -> Result<Replies<Item>> {
        Replies::request("brine-master", &Paths::new(settings)?.sockets, self)
    }

    /// Executes the request on the master.
    pub(crate) async fn handle(self, master: Master, sink: ReplySink) -> Result<()> {
        match self {
            Self::ListKeys => {
                let minions = keys::list(&master, &sink).await?;
                let (master_key, needs_confirmation) =
                    (master.cluster.public_key(), !master.keys.is_confirmed());
                sink.send(KeyList { master: master_key, minions, needs_confirmation }).await
            }
            Self::ConfirmKeys => sink.send(master.keys.confirm().await?).await,
            Self::ChangeKeys(action, listed) => {
                sink.send(keys::apply_action(action, listed, &master, &sink).await?).await
            }
            Self::Run { call, wants_json } => runners::run(&call, wants_json, master, sink).await,
            Self::Preview(spec) => fleet::preview(&spec, &master, sink).await,
            Self::Job { spec, request, ticket } => {
                jobs::run(&spec, *request, ticket, master, sink).await
            }
            Self::Interrupt(ticket) => sink.send(master.jobs.interrupt(ticket).await?).await,
            Self::Explain(spec) => fleet::explain(&spec, &master, sink).await,
        }
    }
}
