//! A simulated master: the real replica on an in-memory disk.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use brine_runtime::clock::Timestamp;
use brine_runtime::database::Storage;
use brine_wire::StoreId;
use brine_wire::peer::cluster::MemberList;
use redb::{BackendError, StorageBackend};

use super::model::Model;
use crate::cluster::banks::pins::Pin;
use crate::cluster::banks::placement::Placement;
use crate::cluster::banks::replica::{Replica, lock};
use crate::cluster::banks::store::Store;
use crate::cluster::membership::Route;

pub(in crate::cluster::banks) const RETENTION: Duration = Duration::from_secs(86_400);

/// Small, so that every transfer takes several pages.
pub(super) const BATCH_SIZE: usize = 3;

pub(in crate::cluster::banks) struct Node {
    pub(in crate::cluster::banks) replica: Replica,
    /// The latest member list that this node knows of.
    pub(super) member_list: MemberList,
    pub(super) pins: Vec<(String, Pin)>,
    pub(super) backup: Vec<u8>,
    /// The route and the number of replicas.
    route: (Route, usize),
    disk: Disk,
    /// How far its clock is ahead, in microseconds.
    skew: u64,
}

impl Node {
    /// `image` is the initial content of its disk.
    pub(in crate::cluster::banks) fn start(
        (store, member_list): (StoreId, MemberList),
        image: Vec<u8>,
        route: (Route, usize),
        skew: u64,
    ) -> Self {
        let disk = Disk(Arc::new(Mutex::new(image)));
        let attached = disk.clone();
        let attach = move |it: &redb::Builder| Ok(it.create_with_backend(attached.clone())?);
        let opened = Store::open(Storage::new("bank".into(), attach)).unwrap();
        let placement = Placement::new(store, Some(&member_list), route.0, route.1);
        let replica = Replica::new(opened, placement, Some(RETENTION), BATCH_SIZE).unwrap();
        Self { replica, member_list, pins: Vec::new(), backup: Vec::new(), route, disk, skew }
    }

    /// The disk as a crash would leave it.
    pub(super) fn image(&self) -> Vec<u8> {
        lock(&self.disk.0).clone()
    }

    pub(in crate::cluster::banks) fn set_member_list(&mut self, member_list: &MemberList) {
        if self.member_list != *member_list {
            let (local, (route, replicas)) = (self.replica.placement().local, self.route);
            self.replica
                .set_placement(Placement::new(local, Some(member_list), route, replicas))
                .unwrap();
            self.member_list = member_list.clone();
        }
    }

    pub(super) fn clock(&self, now: Timestamp) -> Timestamp {
        Timestamp(now.0 + self.skew)
    }

    pub(super) fn contents(&self) -> Model {
        let mut model = Model::default();
        let read = self.replica.store.read(|snapshot| {
            snapshot.heads(&[], |group, head| {
                let name = str::from_utf8(group)?;
                let contents = model.0.entry(name.into()).or_default();
                contents.floor = head.floor;
                snapshot.rows(group, &[], |key, stamp, value| {
                    contents.rows.insert(key.into(), (stamp, value.into()));
                    Ok(true)
                })?;
                Ok(true)
            })
        });
        read.map(|()| model).unwrap()
    }
}

#[derive(Debug, Clone)]
struct Disk(Arc<Mutex<Vec<u8>>>);

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(lock(&self.0).len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        out.copy_from_slice(&lock(&self.0)[offset as usize..][..out.len()]);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let (mut bytes, len) = (lock(&self.0), len as usize);
        let zeros = vec![0; len.saturating_sub(bytes.len())];
        bytes.extend_from_slice(&zeros);
        bytes.truncate(len);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        lock(&self.0)[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }
}
