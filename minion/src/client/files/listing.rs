//! Lists the files of a master's environment, one page at a time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_sls::tree::{Entries, TreePath};
use brine_transport::CallError;
use brine_wire::minion::files::{FileEnvironment, ListEntries, ListFiles};
use tokio::task::JoinSet;

use crate::client::{MasterSession, with_timeout};

/// Timeout for one request. It is long because a whole fleet may be ahead in the master's queue.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) async fn all_files(
    session: &MasterSession,
    location: &FileEnvironment,
) -> Result<Vec<TreePath>> {
    let mut all = Vec::<TreePath>::new();
    loop {
        let after = all.last().map(TreePath::to_string);
        let request = ListFiles { location: location.clone(), after };
        let page = with_timeout(REQUEST_TIMEOUT, session.sender.call(request)).await?;
        if page.is_empty() {
            return Ok(all);
        }
        for path in page {
            all.push(TreePath::new(&path)?);
        }
    }
}

pub(super) async fn entries(
    session: &MasterSession,
    location: &FileEnvironment,
    path: &TreePath,
) -> Result<Entries> {
    let mut all = Entries::new();
    loop {
        let after = all.keys().next_back().map(TreePath::to_string);
        let request = ListEntries { location: location.clone(), path: path.to_string(), after };
        let page = with_timeout(REQUEST_TIMEOUT, session.sender.call(request)).await;
        let page =
            page.with_context(|| format!("cannot get the modes and links of salt://{path}"))?;
        if page.is_empty() {
            return Ok(all);
        }
        for (path, entry) in page {
            all.insert(TreePath::new(&path)?, entry);
        }
    }
}

/// Takes one round trip if none of the directories exists.
pub(super) async fn files_below(
    session: Arc<MasterSession>,
    location: FileEnvironment,
    directories: Vec<TreePath>,
) -> Result<Vec<TreePath>> {
    let list = |directory: TreePath| {
        let (session, location) = (session.clone(), location.clone());
        async move { entries(&session, &location, &directory).await }
    };
    let replies = JoinSet::from_iter(directories.clone().into_iter().map(list)).join_all().await;
    match replies.into_iter().collect::<Result<Vec<_>>>() {
        Ok(replies) => Ok(replies.into_iter().flat_map(files_in).collect()),
        // Release 0.1.0 can only list a whole environment.
        Err(error) if matches!(error.downcast_ref(), Some(CallError::Unsupported)) => {
            let mut all = all_files(&session, &location).await?;
            all.retain(|file| directories.iter().any(|it| file.relative_to(it).is_some()));
            Ok(all)
        }
        Err(error) => Err(error),
    }
}

pub(super) fn files_in(entries: Entries) -> impl Iterator<Item = TreePath> {
    entries.into_iter().filter(|(_, entry)| !entry.is_directory).map(|(path, _)| path)
}
