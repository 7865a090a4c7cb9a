//! `mine.*`

use super::HostFunction;

pub(super) const FUNCTIONS: &[HostFunction] = &[];

/// Runs for as long as the service does.
pub(crate) async fn keep_mine_filled(_minion: crate::service::Minion) {}
