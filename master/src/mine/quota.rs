//! Keeps the mine within its size limit. As space runs out, the largest mines are the first to be
//! refused growth.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::sync::watch;

use crate::cluster::banks::{Bank, size_on_disk};

/// One mine may use the space that the others leave free, divided by this.
const SHARE_DIVISOR: u64 = 8;

/// How long a refusal is reported as a problem.
const PROBLEM_TTL: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(super) struct Quota {
    bank: Bank,
    max_bytes: u64,
    last_refusal: watch::Sender<Option<(Instant, String)>>,
}

impl Quota {
    pub(super) fn new(bank: Bank, max_bytes: u64) -> Self {
        Self { bank, max_bytes, last_refusal: watch::Sender::default() }
    }

    /// Fails if a minion's mine may not grow to `value`. `growth` accumulates the bytes that were
    /// allowed but are not yet written. Blocks on the disk.
    pub(super) fn check(&self, minion: &[u8], value: &[u8], growth: &mut u64) -> Result<()> {
        let (current, wanted) = (self.bank.read(|it| it.bytes(minion))?, size_on_disk(value.len()));
        let limit = self.bank.limit(self.max_bytes, self.bank.bytes());
        let others = (self.bank.bytes() + *growth).saturating_sub(current);
        let allowed = current.max(limit.saturating_sub(others) / SHARE_DIVISOR);
        if wanted > allowed {
            let why = format!(
                "the mine of {} would take {wanted} bytes, and the master has room for {allowed}; \
                 see mine_max_bytes and the master's disk",
                String::from_utf8_lossy(minion)
            );
            self.last_refusal.send_replace(Some((Instant::now(), why.clone())));
            bail!(why);
        }
        *growth += wanted.saturating_sub(current);
        Ok(())
    }

    pub(super) fn problem(&self) -> Option<String> {
        let (at, why) = self.last_refusal.borrow().clone()?;
        (at.elapsed() < PROBLEM_TTL).then_some(why)
    }
}
