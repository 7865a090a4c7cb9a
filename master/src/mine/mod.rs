//! The mine.

use std::path::Path;

use anyhow::Result;
use brine_common::transport::Responder;
use brine_wire::mine::{MineQuery, MineUpdate};
use brine_wire::{Epoch, MinionId};

use crate::service::Master;

#[derive(Clone)]
pub(crate) struct Mine;

impl Mine {
    pub(crate) fn open(_data: &Path) -> Result<Self> {
        Ok(Self)
    }

    pub(crate) fn update(&self, _: &MinionId, _: Epoch, _: MineUpdate, _: Responder) {}

    pub(crate) fn query(&self, _: &MinionId, _: MineQuery, _: &Master, _: Responder) {}
}
