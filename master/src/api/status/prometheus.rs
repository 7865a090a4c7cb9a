//! Formats the status in Prometheus's text format. No label value is under a minion's control.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::{JobStats, MasterStatus, MinionStats, ResourceStats, RunStats, STARTED};
use crate::metrics::QUERY_DURATION;

impl MasterStatus {
    pub(crate) fn into_metrics(self) -> anyhow::Result<String> {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(Scrape(self)));
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text)
    }
}

struct Scrape(MasterStatus);

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scrape").finish_non_exhaustive()
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (out, status) = (&mut Metrics(encoder), &self.0);
        status.encode_process(out)?;
        status.minions.encode(out)?;
        status.resources.encode(out)?;
        let (name, help) = ("brine_query_duration_seconds", "Time to resolve a target.");
        QUERY_DURATION.encode(out.0.encode_descriptor(
            name,
            help,
            None,
            MetricType::Histogram,
        )?)?;
        status.jobs.encode(out)?;
        status.runs.encode(out)?;
        status.encode_events(out)?;
        status.encode_audit(out)?;
        status.encode_cluster(out)?;
        status.encode_git(out)
    }
}

impl MasterStatus {
    fn encode_process(&self, out: &mut Metrics<'_>) -> fmt::Result {
        let process = &self.process;
        out.gauges("brine_build_info", "The release.", [([("version", self.version)], 1)])?;
        out.gauge("brine_ready", "Whether /readyz succeeds.", u64::from(self.ready))?;
        out.gauge(
            "brine_reload_failed",
            "Whether the last reload failed.",
            u64::from(process.reload_failed),
        )?;
        out.counter(
            "brine_storage_write_failures",
            "Commits that failed to write to disk.",
            process.writes_failed,
        )?;
        out.gauge(
            "brine_storage_free_bytes",
            "Free space on the data directory's disk.",
            process.disk_free_bytes,
        )?;
        out.gauge(
            "process_resident_memory_bytes",
            "Resident memory, with the mapped index.",
            process.resident_bytes,
        )?;
        out.gauge(
            "process_start_time_seconds",
            "When the master started, since 1970.",
            STARTED.0 / 1_000_000,
        )
    }

    fn encode_events(&self, out: &mut Metrics<'_>) -> fmt::Result {
        out.counter(
            "brine_events_logged",
            "Events that this disk has ever logged.",
            self.events.logged,
        )?;
        out.gauge(
            "brine_reactor_lag_events",
            "Logged events that the reactor has not yet processed.",
            self.events.reactor_lag,
        )
    }

    fn encode_audit(&self, out: &mut Metrics<'_>) -> fmt::Result {
        let audit = &self.audit;
        out.counter("brine_audit_entries", "Entries written to the audit log.", audit.entries)?;
        out.counter("brine_audit_refusals", "Requests and sign-ins refused.", audit.refusals)?;
        out.gauge("brine_audit_bytes", "The size of the audit log's entries.", audit.bytes)
    }

    fn encode_cluster(&self, out: &mut Metrics<'_>) -> fmt::Result {
        let peers = || self.cluster.peers.iter().map(|(id, peer)| (("peer", id.as_str()), peer));
        out.gauge(
            "brine_cluster_planned_members",
            "The expected number of masters.",
            self.cluster.planned as u64,
        )?;
        out.gauge(
            "brine_cluster_quorum",
            "Whether this is a full member with a quorum and a leader.",
            u64::from(self.cluster.has_quorum),
        )?;
        out.gauges(
            "brine_cluster_peer_up",
            "Whether the peer answers.",
            peers().map(|(id, peer)| ([id], peer.connected.into())),
        )?;
        out.gauges(
            "brine_replication_lag_events",
            "Events of this log that the peer is missing.",
            peers().filter_map(|(id, peer)| Some(([id], peer.event_lag?))),
        )?;
        let lags = peers().flat_map(|(id, peer)| {
            peer.lag.iter().map(move |(bank, lag)| ([id, ("bank", bank.as_str())], *lag as u64))
        });
        out.gauges(
            "brine_replication_lag_slots",
            "Slots and chunks of a bank that the peer is missing.",
            lags,
        )
    }

    fn encode_git(&self, out: &mut Metrics<'_>) -> fmt::Result {
        let remotes = Vec::from_iter(self.git.iter().flat_map(|(purpose, remotes)| {
            remotes
                .iter()
                .map(|(name, it)| ([("purpose", *purpose), ("remote", name.as_str())], it))
        }));
        out.gauges(
            "brine_git_age_seconds",
            "Time since the remote confirmed the commit that is served.",
            remotes.iter().filter_map(|(labels, remote)| Some((*labels, remote.age?))),
        )?;
        out.gauges(
            "brine_git_failing",
            "Whether the remote's last update failed.",
            remotes.iter().map(|(labels, remote)| (*labels, remote.error.is_some().into())),
        )
    }
}

impl MinionStats {
    fn encode(&self, out: &mut Metrics<'_>) -> fmt::Result {
        let keys = [("accepted", self.accepted), ("pending", self.pending)];
        out.gauges(
            "brine_keys",
            "Minions' keys.",
            keys.map(|(state, count)| ([("state", state)], count as u64)),
        )?;
        out.gauge(
            "brine_sessions",
            "Minion daemons that have a session here.",
            self.sessions as u64,
        )?;
        out.gauge("brine_connections", "Connections to the minion port.", self.connections)?;
        out.gauge(
            "brine_connections_limit",
            "The most connections that the open file limit allows.",
            self.room,
        )?;
        out.outcomes(
            "brine_sign_ons",
            "Sign-ons of daemons and one-shot calls.",
            [("accepted", self.sign_ons), ("unaccepted", self.sign_ons_unaccepted)],
        )
    }
}

impl ResourceStats {
    fn encode(&self, out: &mut Metrics<'_>) -> fmt::Result {
        out.gauge("brine_resources", "Registered resources of all types.", self.total())?;
        out.outcomes(
            "brine_registrations",
            "Inventories from minions and peers.",
            [("committed", self.registrations), ("failed", self.registrations_failed)],
        )?;
        out.counter("brine_registration_chunks", "Chunks that were stored.", self.chunks)?;
        out.gauge("brine_registrations_open", "Registrations under way.", self.registering)?;
        out.gauge("brine_inventories_failing", "Inventories with an error.", self.failing)
    }
}

impl RunStats {
    fn encode(&self, out: &mut Metrics<'_>) -> fmt::Result {
        out.counter(
            "brine_runs_started",
            "Runs of orchestrations started on this master.",
            self.started,
        )?;
        out.gauge("brine_runs_open", "Unfinished runs that this master executes.", self.open)?;
        out.counter(
            "brine_runs_taken_over",
            "Runs taken over from another member.",
            self.taken_over,
        )?;
        out.outcomes(
            "brine_runs_ended",
            "Runs that have ended. A cancelled one has failed.",
            [("succeeded", self.succeeded), ("failed", self.failed)],
        )
    }
}

impl JobStats {
    fn encode(&self, out: &mut Metrics<'_>) -> fmt::Result {
        out.counter("brine_jobs_started", "Jobs started on this master.", self.started)?;
        out.gauge("brine_jobs_open", "Jobs that wait for a target.", self.open)?;
        out.outcomes(
            "brine_job_returns",
            "Returns of minions and resources.",
            [("succeeded", self.succeeded), ("failed", self.failed)],
        )
    }
}

/// Encodes one metric per call. The library appends `_total` to the name of a counter.
struct Metrics<'a>(DescriptorEncoder<'a>);

impl Metrics<'_> {
    /// Omits an unknown value instead of reporting 0.
    fn gauge(&mut self, name: &str, help: &str, value: impl Into<Option<u64>>) -> fmt::Result {
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        value.into().map_or(Ok(()), |value| metric.encode_gauge(&value))
    }

    /// A gauge with one value for each set of labels.
    fn gauges<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = ([(&'a str, &'a str); N], u64)>,
    ) -> fmt::Result {
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        samples
            .into_iter()
            .try_for_each(|(labels, value)| metric.encode_family(&labels)?.encode_gauge(&value))
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        metric.encode_counter::<NoLabelSet, _, u64>(&value, None)
    }

    /// A counter with the label `outcome`.
    fn outcomes(&mut self, name: &str, help: &str, counts: [(&str, u64); 2]) -> fmt::Result {
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        counts.into_iter().try_for_each(|(outcome, count)| {
            metric
                .encode_family(&[("outcome", outcome)])?
                .encode_counter::<NoLabelSet, _, u64>(&count, None)
        })
    }
}
