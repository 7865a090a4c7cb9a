//! Lists the files of a master's environment, one page at a time.

use std::time::Duration;

use anyhow::{Context, Result};
use brine_sls::tree::{Entries, TreePath};
use brine_transport::CallError;
use brine_wire::ToMaster;
use brine_wire::link::packet::Request;
use brine_wire::minion::files::{FileEnvironment, ListEntries, ListFiles, ListFilesBelow};

use crate::client::{MasterSession, with_timeout};

/// Timeout for one request. It is long because a whole fleet may be ahead in the master's queue.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) async fn all_files(
    session: &MasterSession,
    location: &FileEnvironment,
) -> Result<Vec<TreePath>> {
    all_pages(session, |after| ListFiles { location: location.clone(), after }).await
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

/// Takes one request if none of the directories exists.
pub(super) async fn files_below(
    session: &MasterSession,
    location: &FileEnvironment,
    directories: &[TreePath],
) -> Result<Vec<TreePath>> {
    let request = |after| ListFilesBelow {
        location: location.clone(),
        directories: directories.iter().map(TreePath::to_string).collect(),
        after,
    };
    match all_pages(session, request).await {
        // Release 0.1.0 can only list a whole environment.
        Err(error) if matches!(error.downcast_ref(), Some(CallError::Unsupported)) => {
            let mut all = all_files(session, location).await?;
            all.retain(|file| directories.iter().any(|it| file.relative_to(it).is_some()));
            Ok(all)
        }
        listed => listed,
    }
}

async fn all_pages<R: Request<Message = ToMaster, Reply = Vec<String>>>(
    session: &MasterSession,
    request_after: impl Fn(Option<String>) -> R,
) -> Result<Vec<TreePath>> {
    let mut all = Vec::<TreePath>::new();
    loop {
        let request = request_after(all.last().map(TreePath::to_string));
        let page = with_timeout(REQUEST_TIMEOUT, session.sender.call(request)).await?;
        if page.is_empty() {
            return Ok(all);
        }
        for path in page {
            all.push(TreePath::new(&path)?);
        }
    }
}
