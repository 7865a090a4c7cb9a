//! `inotify`: changes to files, told as they happen.

mod batch;
mod files;
mod reader;
mod watches;

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_common::service::blocking;
pub(super) use files::Files;
use reader::Reader;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep, sleep_until};

use super::Post;
use super::definition::Pace;

/// How long a change waits for its writer to finish, so that one save is one event.
const SETTLING: Duration = Duration::from_millis(100);

/// How often a beacon that a state run has muted makes sure that there still is one.
const RUN_CHECK: Duration = Duration::from_secs(1);

const RETRY: Duration = Duration::from_secs(10);

pub(super) async fn keep(files: &Arc<Files>, pace: Pace, post: &Post) {
    loop {
        let Err(error) = watch(files, pace, post).await;
        post.report(Vec::new(), Some(format!("{error:#}"))).await;
        sleep(RETRY).await;
    }
}

/// Events are read at once even with an `interval`, so that the watches follow the files.
async fn watch(files: &Arc<Files>, pace: Pace, post: &Post) -> Result<Infallible> {
    let (own, config) = (files.clone(), post.minion.config.clone());
    let config = pace.disable_during_state_run.then_some(config);
    let mut reader = blocking(move || Reader::open(own, config)).await?;
    let descriptor = reader.watches.inotify.as_fd().try_clone_to_owned()?;
    #[allow(unsafe_code)]
    // SAFETY: it owns the descriptor, which therefore stays open and the same.
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
    let descriptor = descriptor.map_err(std::io::Error::from)?;
    let mut trouble = reader.watches.trouble();
    post.report(Vec::new(), trouble.clone()).await;
    let (start, mut due) = (Instant::now(), None);
    loop {
        let (mut ready, mut checks_runs) = (None, false);
        tokio::select! {
            readable = descriptor.readable() => ready = Some(readable?),
            () = sleep_until(due.unwrap_or(start)), if due.is_some() => {}
            () = sleep(RUN_CHECK), if reader.is_muted() => checks_runs = true,
        }
        let is_drained;
        (is_drained, reader) = blocking(move || {
            let checked = if checks_runs { reader.check_runs() } else { Ok(()) };
            (checked.and_then(|()| reader.read()), reader)
        })
        .await;
        if let (true, Some(mut ready)) = (is_drained?, ready) {
            ready.clear_ready();
        }
        let (now, mut findings) = (Instant::now(), Vec::new());
        let wait = pace.interval.map_or(SETTLING, |interval| until_next(now - start, interval));
        let is_due = match reader.batch.is_empty() {
            true => false,
            false => {
                *due.get_or_insert(now + wait) <= now
                    || pace.interval.is_none() && reader.batch.is_settled()
            }
        };
        if is_due || reader.batch.is_empty() {
            let batch = std::mem::take(&mut reader.batch);
            if batch.has_overflowed {
                tracing::warn!(
                    "the beacon `{}` has missed changes: its queue overflowed",
                    post.name
                );
            }
            (findings, due) = (batch.into_findings(&files.roots, files.coalesce), None);
        }
        if is_due || trouble != reader.watches.trouble() {
            trouble = reader.watches.trouble();
            post.report(findings, trouble.clone()).await;
        }
    }
}

/// How long it is to the next whole number of intervals.
fn until_next(elapsed: Duration, interval: Duration) -> Duration {
    interval - Duration::from_nanos((elapsed.as_nanos() % interval.as_nanos()) as u64)
}
