//! The minion as a client of its masters: their settings, sign-on, and requests for files, pillar
//! and anything else.

mod connect_race;
mod diagnostics;
mod draining;
mod failover;
mod files;
mod links;
mod one_shot;
mod pillar;
mod request;
mod rotations;
mod settings;
mod sign_on;
mod trust;

pub(crate) use connect_race::{ConnectRace, HeadStart};
pub(crate) use diagnostics::{Finding, diagnose};
pub(crate) use draining::{DRAINING_LOCK, is_draining, is_locked};
pub(crate) use failover::Failover;
pub(crate) use files::FileServer;
pub(crate) use links::{Connected, LinkState, Links, Reservation};
pub(crate) use one_shot::with_masters;
pub(crate) use pillar::{
    CompiledPillar, PillarError, PillarSettings, announce_grains, download_pillar,
    download_resource_pillar,
};
pub(crate) use request::{
    CallOrigin, MasterClient, MasterSession, NO_MASTER, Sessions, with_timeout,
};
pub(crate) use settings::Masters;
pub(crate) use sign_on::{Connector, Link, SessionError, has_signed_on};
pub(crate) use trust::SessionKey;
