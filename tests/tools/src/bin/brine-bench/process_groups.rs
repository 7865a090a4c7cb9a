//! Measures daemons that consist of many processes, as Salt's do.

use std::fs;
use std::time::Duration;

use brine_harness::wait_until;

use crate::measure::{PeakSampler, read_proc_bytes};

/// Computing PSS walks every page, so sample rarely.
const SAMPLE_PERIOD: Duration = Duration::from_millis(500);

/// Process groups, by the pids of their leaders.
pub(crate) struct ProcessGroups(pub(crate) Vec<u32>);

impl ProcessGroups {
    /// The total PSS of all members, which counts a shared page at most once.
    pub(crate) fn memory(&self) -> f64 {
        let pss = |(pid, _)| read_proc_bytes(&format!("/proc/{pid}/smaps_rollup"), "Pss:");
        self.members().filter_map(pss).sum()
    }

    pub(crate) fn watch_memory(self) -> PeakSampler {
        PeakSampler::of(SAMPLE_PERIOD, move || Some(self.memory()))
    }

    /// Waits until no member is runnable or in disk wait for five samples in a row.
    pub(crate) fn wait_until_idle(&self) {
        let mut idle_samples = 0;
        wait_until("the processes to become idle", || {
            let is_busy = self.members().any(|(_, state)| state == "R" || state == "D");
            idle_samples = if is_busy { 0 } else { idle_samples + 1 };
            idle_samples == 5
        });
    }

    /// The pid and scheduler state of each member.
    fn members(&self) -> impl Iterator<Item = (u32, String)> {
        fs::read_dir("/proc").expect("it is mounted").flatten().filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            let mut fields = stat.rsplit_once(") ")?.1.split(' ');
            let (state, group) = (fields.next()?, fields.nth(1)?.parse().ok()?);
            self.0.contains(&group).then(|| (pid, state.to_owned()))
        })
    }
}
