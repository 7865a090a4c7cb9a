//! The `inotify` beacon, which reports file changes as they happen.

mod batch;
mod files;
mod reader;
mod watches;

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep, sleep_until};

use super::BeaconContext;
use super::definition::RunOptions;
use reader::Reader;

pub(super) use files::Files;

/// How long to wait for a writer to finish, so that saving a file produces one event.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// How often a beacon that is muted by a state run checks that the run is still in progress.
const STATE_RUN_POLL: Duration = Duration::from_secs(1);

const RETRY_DELAY: Duration = Duration::from_secs(10);

pub(super) async fn run(files: &Arc<Files>, options: RunOptions, context: &BeaconContext) {
    loop {
        let Err(error) = watch(files, options, context).await;
        context.report(Vec::new(), Some(format!("{error:#}"))).await;
        sleep(RETRY_DELAY).await;
    }
}

/// Watches the files until an error occurs. Kernel events are read immediately even with an
/// `interval`, to keep the watches up to date.
async fn watch(
    files: &Arc<Files>,
    options: RunOptions,
    context: &BeaconContext,
) -> Result<Infallible> {
    let (reader_files, paths) = (files.clone(), context.ctx.settings.paths.clone());
    let paths = options.disable_during_state_run.then_some(paths);
    let mut reader = blocking(move || Reader::open(reader_files, paths)).await?;
    let descriptor = reader.watches.inotify.as_fd().try_clone_to_owned()?;
    #[allow(unsafe_code)]
    // SAFETY: it owns the descriptor, which therefore stays open and the same.
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
    let descriptor = descriptor.map_err(std::io::Error::from)?;
    let mut warning = reader.watches.warning();
    context.report(Vec::new(), warning.clone()).await;
    let (start, mut flush_at) = (Instant::now(), None);
    loop {
        let (mut ready, mut should_check_runs) = (None, false);
        tokio::select! {
            readable = descriptor.readable() => ready = Some(readable?),
            () = sleep_until(flush_at.unwrap_or(start)), if flush_at.is_some() => {}
            () = sleep(STATE_RUN_POLL), if reader.is_muted() => should_check_runs = true,
        }
        let is_drained;
        (is_drained, reader) = blocking(move || {
            let checked = if should_check_runs { reader.check_state_runs() } else { Ok(()) };
            (checked.and_then(|()| reader.read()), reader)
        })
        .await;
        if let (true, Some(mut ready)) = (is_drained?, ready) {
            ready.clear_ready();
        }
        let (now, mut events) = (Instant::now(), Vec::new());
        let wait = options.interval.map_or(DEBOUNCE, |interval| until_next(now - start, interval));
        let should_flush = match reader.batch.is_empty() {
            true => false,
            false => {
                *flush_at.get_or_insert(now + wait) <= now
                    || options.interval.is_none() && reader.batch.is_settled()
            }
        };
        if should_flush || reader.batch.is_empty() {
            let batch = std::mem::take(&mut reader.batch);
            if batch.has_overflowed {
                tracing::warn!(
                    "the beacon `{}` has missed changes: its queue overflowed",
                    context.name
                );
            }
            (events, flush_at) = (batch.into_events(&files.roots, files.coalesce), None);
        }
        if should_flush || warning != reader.watches.warning() {
            warning = reader.watches.warning();
            context.report(events, warning.clone()).await;
        }
    }
}

/// The time until the next multiple of `interval`.
fn until_next(elapsed: Duration, interval: Duration) -> Duration {
    interval - Duration::from_nanos((elapsed.as_nanos() % interval.as_nanos()) as u64)
}
