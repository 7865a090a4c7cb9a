//! Keeps the service's links to its masters.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brine_common::service::Complaint;
use brine_common::transport::{Address, Backoff, Sender};
use brine_wire::ToMaster;
use tokio::task::JoinSet;

use super::Caller;
use super::serve::serve;
use crate::inventory::Registrar;
use crate::service::Minion;

/// A link that lasted this long was sound, so its end starts the waits between tries afresh.
const SOUND: Duration = Duration::from_secs(1);

/// The service's sessions that are up.
#[derive(Clone, Default)]
pub(crate) struct Links(Arc<Mutex<BTreeMap<Address, Connected>>>);

/// The way to one master, for as long as its session lasts.
#[derive(Clone)]
pub(crate) struct Connected {
    pub(crate) sender: Sender<ToMaster>,
    pub(crate) registrar: Registrar,
}

impl Links {
    pub(crate) fn connected(&self) -> Vec<(Address, Connected)> {
        self.lock().clone().into_iter().collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Address, Connected>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Runs for ever.
pub(crate) async fn stay_connected(caller: Caller, minion: Minion) {
    let addresses = minion.config.masters.addresses.iter().cloned();
    let links: JoinSet<_> =
        addresses.map(|address| keep(address, caller.clone(), minion.clone())).collect();
    links.join_all().await;
}

async fn keep(address: Address, caller: Caller, minion: Minion) {
    let (mut backoff, mut complaint) = (Backoff::default(), Complaint::default());
    loop {
        let wait = |why| {
            complaint.warn(format!("waiting for the master at {address}: {why}"));
            Ok(())
        };
        match caller.sign_on(&address, wait).await {
            Ok(link) => {
                tracing::info!("signed on to master {} at {address}", link.master.member);
                complaint.clear();
                let began = Instant::now();
                let sender = link.session.sender.clone();
                let registrar = Registrar::new(&minion.inventories, sender.clone(), &address);
                minion
                    .links
                    .lock()
                    .insert(address.clone(), Connected { sender, registrar: registrar.clone() });
                let Err(error) = serve(link, &minion, registrar).await;
                minion.links.lock().remove(&address);
                tracing::warn!("lost the master at {address}: {error:#}");
                if began.elapsed() > SOUND {
                    backoff = Backoff::default();
                }
            }
            Err(error) => complaint.warn(format!("waiting for the master at {address}: {error:#}")),
        }
        tokio::time::sleep(backoff.next_wait()).await;
    }
}
