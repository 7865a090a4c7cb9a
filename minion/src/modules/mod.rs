//! The execution modules, one file each. A module declares its functions with
//! [`functions!`](crate::exec::functions), and needs only its `mod` line here.

mod apache;
mod archive;
mod cmd;
mod config;
mod cp;
mod cron;
mod disk;
pub(crate) mod doctor;
mod environ;
mod event;
mod file;
mod git;
mod grains;
mod grains_editing;
mod group;
mod http;
mod ini;
mod log;
pub(crate) mod matching;
pub(crate) mod mine;
mod network;
mod pillar;
mod pip;
mod pkg;
mod plan;
mod refresh;
mod service;
mod shadow;
mod slsutil;
mod status;
mod status_masters;
mod sys;
mod test;
mod user;
