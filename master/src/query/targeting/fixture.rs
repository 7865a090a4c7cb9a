//! Test fixture: a real index, with the accepted minions and collectors that resolving needs.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};

use brine_index::fixture::{self, compound};
use brine_wire::MinionId;

use super::{CollectorStatus, ResolveContext, Resolved, resolve};
use crate::inventory::shards::QueryResult;

pub(super) struct Fixture {
    index: fixture::Fixture,
    pub(super) accepted: BTreeSet<MinionId>,
    pub(super) collector_status: CollectorStatus,
}

impl Deref for Fixture {
    type Target = fixture::Fixture;

    fn deref(&self) -> &Self::Target {
        &self.index
    }
}

impl DerefMut for Fixture {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.index
    }
}

impl Fixture {
    pub(super) fn new() -> Self {
        let (accepted, collector_status) = Default::default();
        Self { index: fixture::Fixture::default(), accepted, collector_status }
    }

    pub(super) fn resolve(&self, text: &str) -> Resolved {
        self.try_resolve(text).unwrap()
    }

    pub(super) fn try_resolve(&self, text: &str) -> QueryResult<Resolved> {
        resolve(self.snapshot(), self.context(), &compound(text))
    }

    pub(super) fn context(&self) -> ResolveContext<'_> {
        ResolveContext {
            accepted: &self.accepted,
            collector_status: &self.collector_status,
            per_host: None,
        }
    }

    pub(super) fn labels(&self, text: &str) -> Vec<String> {
        self.resolve(text).entities().iter().map(|entity| entity.label().into_owned()).collect()
    }
}
