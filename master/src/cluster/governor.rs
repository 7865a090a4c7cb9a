//! Keeps the papers and the set of links in step with the view, and logs what changes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use brine_common::service::Complaint;
use brine_common::transport::Address;
use brine_wire::MemberId;
use brine_wire::cluster::{Charter, Roll};
use tokio::task::{AbortHandle, JoinSet};

use super::view::{Reach, View};
use super::{dial, founding, members};
use crate::service::Master;

/// A reason for not being ready is logged once the view has been still for this long.
const SETTLING: Duration = Duration::from_secs(1);

/// Runs for ever.
pub(crate) async fn govern(master: Master) {
    let cluster = &master.cluster;
    let mut views = cluster.0.view.subscribe();
    let (mut tasks, mut dialled) = (JoinSet::new(), BTreeMap::<Address, AbortHandle>::new());
    let (mut unsaved, mut unready) = (Complaint::default(), Complaint::default());
    let mut told = Told::default();
    let listener = cluster.clone();
    tasks.spawn(async move {
        tokio::time::sleep(dial::LISTENING).await;
        listener.0.view.send_if_modified(|view| std::mem::take(&mut view.is_listening));
    });
    loop {
        views.mark_unchanged();
        let advance = |view: &View| Ok(founding::advance(view, |roll| draft(roll, &master)));
        match cluster.amend(advance).await {
            Ok(()) => unsaved.clear(),
            Err(error) => unsaved.warn(format!("{error:#}")),
        }

        let wanted = cluster.look(View::addresses);
        for (address, task) in dialled.extract_if(.., |address, _| !wanted.contains(address)) {
            task.abort();
            cluster.0.view.send_modify(|view| drop(view.links.remove(&address)));
            cluster.lines().remove(&address);
        }
        for address in wanted {
            dialled.entry(address).or_insert_with_key(|address| {
                cluster
                    .0
                    .view
                    .send_modify(|view| drop(view.links.insert(address.clone(), Reach::Dialling)));
                tasks.spawn(dial::stay_linked(address.clone(), master.clone()))
            });
        }
        while tasks.try_join_next().is_some() {}

        if cluster.look(|view| told.update(view)) {
            unready.clear();
        }
        if tokio::time::timeout(SETTLING, views.changed()).await.is_err()
            && let Err(why) = cluster.look(members::readiness)
        {
            unready.warn(format!("not ready: {why}"));
        }
    }
}

/// Starts a new era with the members that are within reach.
pub(crate) async fn recover(master: &Master) -> Result<()> {
    master.cluster.amend(|view| founding::recover(view, |roll| draft(roll, master))).await?;
    tracing::warn!("the cluster is recovered from this master, with the members within reach");
    Ok(())
}

pub(super) fn draft(founders: Roll, master: &Master) -> Charter {
    Charter::new(founders, &master.cluster.key(), master.council.bequest())
}

/// What the log has said of a ready cluster: its members and its leader.
#[derive(Default)]
struct Told(Option<(Vec<MemberId>, MemberId)>);

impl Told {
    /// Returns whether the master is ready.
    fn update(&mut self, view: &View) -> bool {
        let now = members::readiness(view)
            .ok()
            .zip(view.roll())
            .map(|(leader, roll)| (Vec::from_iter(roll.members().into_keys().cloned()), leader));
        if let Some((members, leader)) = now.as_ref().filter(|_| now != self.0) {
            let members = Vec::from_iter(members.iter().map(MemberId::as_str)).join(", ");
            tracing::info!("the cluster is ready: its members are {members}, and {leader} leads");
        }
        self.0 = now;
        self.0.is_some()
    }
}
