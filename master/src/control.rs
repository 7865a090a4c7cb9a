//! What the clients can ask of the master, and which part answers.

use anyhow::Result;
use brine_common::config::{Paths, Settings};
use brine_common::control::{Outlet, Replies};
use brine_common::target::TargetSpec;
use brine_wire::{Call, PublicKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::keys::{self, Action, ListedKey};
use crate::service::Master;
use crate::{inquiry, jobs, runners};

/// Each variant names the type of its answer's items.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// One [`KeyList`].
    ListKeys,
    /// One list of the [`ListedKey`]s that were changed.
    ChangeKeys(Action, Vec<ListedKey>),
    /// [`runners::Piece`]s.
    Run { call: Call, wants_json: bool },
    /// Strings, each of several labels with a newline after each.
    Preview(TargetSpec),
    /// One list of [`inquiry::Explanation`]s.
    Explain(TargetSpec),
    /// [`jobs::Progress`].
    Job { spec: TargetSpec, wish: Box<jobs::Wish>, follow: bool },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct KeyList {
    /// None until its cluster is founded.
    pub(crate) master: Option<PublicKey>,
    pub(crate) minions: Vec<ListedKey>,
}

impl Request {
    /// The client's side: sends the request to the master that these settings describe.
    pub(crate) fn send<Item: DeserializeOwned>(
        &self,
        settings: &Settings,
    ) -> Result<Replies<Item>> {
        Replies::ask("brine-master", &Paths::new(settings)?.sockets, self)
    }

    /// The master's side.
    pub(crate) async fn answer(self, master: Master, outlet: Outlet) -> Result<()> {
        match self {
            Self::ListKeys => {
                let minions = keys::list(&master, &outlet).await?;
                outlet.send(KeyList { master: master.cluster.public_key(), minions }).await
            }
            Self::ChangeKeys(action, listed) => {
                outlet.send(keys::act(action, listed, &master, &outlet).await?).await
            }
            Self::Run { call, wants_json } => runners::run(&call, wants_json, master, outlet).await,
            Self::Preview(spec) => inquiry::preview(&spec, &master, outlet).await,
            Self::Job { spec, wish, follow } => {
                jobs::run(&spec, *wish, follow, master, outlet).await
            }
            Self::Explain(spec) => inquiry::explain(&spec, &master, outlet).await,
        }
    }
}
