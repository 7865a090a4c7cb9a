//! The state modules, one file each. A module declares its state functions with
//! [`states!`](super::table::states), and needs only its `mod` line here.

mod alias;
mod alternatives;
mod apache;
mod archive;
mod cmd;
mod cron;
mod debconf;
mod environ;
mod event;
mod file;
mod git;
mod grains;
mod group;
mod host;
mod http;
mod ini;
mod iptables;
mod kmod;
mod locale;
mod module;
mod mount;
mod outcome;
mod pip;
mod pkg;
mod pkgrepo;
mod plan;
mod saltutil;
mod schedule;
mod service;
mod ssh_auth;
mod ssh_known_hosts;
mod sysctl;
mod test;
mod timezone;
mod user;
mod virtualenv;

pub(super) use file::ensure_no_self_source;
pub(super) use module::called_functions;
