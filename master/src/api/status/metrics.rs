//! Formats the status in Prometheus's text format. No label value is under a minion's control.

use std::fmt::{Display, Write};

use super::{JobStats, MasterStatus, MinionStats, QueryStats, ResourceStats, STARTED};

#[derive(Default)]
struct MetricsWriter {
    text: String,
    /// The metric that is being written.
    name: &'static str,
}

impl MasterStatus {
    pub(super) fn metrics(&self) -> String {
        let (mut out, process) = (MetricsWriter::default(), &self.process);
        out.gauge("brine_build_info", "The release.").labelled(&[("version", self.version)], 1);
        out.gauge("brine_ready", "Whether /readyz succeeds.").flag(&[], self.ready);
        out.gauge("brine_reload_failed", "Whether the last reload found wrong settings.")
            .flag(&[], process.reload_failed);
        out.counter("brine_storage_write_failures_total", "Commits that the disk refused.")
            .value(process.writes_failed);
        out.gauge("brine_storage_free_bytes", "Room on the disk of the stored data.")
            .optional(&[], process.disk_free_bytes);
        out.gauge("process_resident_memory_bytes", "Resident memory, with the mapped index.")
            .optional(&[], process.resident_bytes);
        out.gauge("process_start_time_seconds", "When the master started, since 1970.")
            .value(STARTED.0 / 1_000_000);
        self.minions.write(&mut out);
        self.resources.write(&mut out);
        self.queries.write(&mut out);
        self.jobs.write(&mut out);
        out.counter("brine_events_logged_total", "Events that this disk has ever logged.")
            .value(self.events.logged);
        out.gauge(
            "brine_reactor_lag_events",
            "Logged events that the reactor has not yet processed.",
        )
        .optional(&[], self.events.reactor_lag);
        self.write_cluster(&mut out);
        self.write_git(&mut out);
        out.text
    }

    fn write_cluster(&self, out: &mut MetricsWriter) {
        let peers = || self.cluster.peers.iter().map(|(id, peer)| (id.as_str(), peer));
        out.gauge("brine_cluster_planned_members", "How many masters there are meant to be.")
            .value(self.cluster.planned);
        out.gauge(
            "brine_cluster_quorum",
            "Whether this is a full member with a quorum and a leader.",
        )
        .flag(&[], self.cluster.has_quorum);
        out.gauge("brine_cluster_peer_up", "Whether the peer answers.");
        peers().for_each(|(id, peer)| out.flag(&[("peer", id)], peer.connected));
        out.gauge("brine_replication_lag_events", "Events of this log that the peer is missing.");
        peers().for_each(|(id, peer)| out.optional(&[("peer", id)], peer.event_lag));
        out.gauge(
            "brine_replication_lag_slots",
            "Slots and chunks of a bank that the peer is missing.",
        );
        for (id, peer) in peers() {
            for (bank, lag) in &peer.lag {
                out.labelled(&[("peer", id), ("bank", bank)], lag);
            }
        }
    }

    fn write_git(&self, out: &mut MetricsWriter) {
        let remotes = Vec::from_iter(self.git.iter().flat_map(|(purpose, remotes)| {
            remotes
                .iter()
                .map(|(name, it)| ([("purpose", *purpose), ("remote", name.as_str())], it))
        }));
        out.gauge(
            "brine_git_age_seconds",
            "Time since the remote confirmed the commit that is served.",
        );
        remotes.iter().for_each(|(labels, remote)| out.optional(labels, remote.age));
        out.gauge("brine_git_failing", "Whether the remote's last update failed.");
        remotes.iter().for_each(|(labels, remote)| out.flag(labels, remote.error.is_some()));
    }
}

impl MinionStats {
    fn write(&self, out: &mut MetricsWriter) {
        out.gauge("brine_keys", "Minions' keys.");
        out.labelled(&[("state", "accepted")], self.accepted);
        out.labelled(&[("state", "pending")], self.pending);
        out.gauge("brine_sessions", "Minion daemons that have a session here.")
            .value(self.sessions);
        out.gauge("brine_connections", "Connections to the port for minions.")
            .value(self.connections);
        out.gauge(
            "brine_connections_limit",
            "Connections that the limit on open files has room for.",
        )
        .value(self.room);
        out.counter("brine_sign_ons_total", "Sign-ons of daemons and one-shot calls.");
        out.labelled(&[("outcome", "accepted")], self.sign_ons);
        out.labelled(&[("outcome", "unaccepted")], self.sign_ons_unaccepted);
    }
}

impl ResourceStats {
    fn write(&self, out: &mut MetricsWriter) {
        out.gauge("brine_resources", "Registered resources of all types.").value(self.total());
        out.counter("brine_registrations_total", "Inventories from minions and peers.");
        out.labelled(&[("outcome", "committed")], self.registrations);
        out.labelled(&[("outcome", "failed")], self.registrations_failed);
        out.counter("brine_registration_chunks_total", "Chunks that were stored.")
            .value(self.chunks);
        out.gauge("brine_registrations_open", "Registrations under way.").value(self.registering);
        out.gauge("brine_inventories_failing", "Inventories with an error.").value(self.failing);
    }
}

impl QueryStats {
    fn write(&self, out: &mut MetricsWriter) {
        out.begin("brine_query_duration_seconds", "histogram", "Time to resolve a target.");
        for (bound, count) in &self.within {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            out.sample("_bucket", &[("le", &bound)], count);
        }
        out.sample("_sum", &[], self.seconds);
        out.sample("_count", &[], self.count);
    }
}

impl JobStats {
    fn write(&self, out: &mut MetricsWriter) {
        out.counter("brine_jobs_started_total", "Jobs that this master was asked for.")
            .value(self.started);
        out.gauge("brine_jobs_open", "Jobs that wait for a target.").value(self.open);
        out.counter("brine_job_returns_total", "Returns of minions and resources.");
        out.labelled(&[("outcome", "succeeded")], self.succeeded);
        out.labelled(&[("outcome", "failed")], self.failed);
    }
}

impl MetricsWriter {
    fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "gauge", help)
    }

    fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "counter", help)
    }

    fn begin(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        self.name = name;
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        self
    }

    fn value(&mut self, value: impl Display) {
        self.labelled(&[], value);
    }

    fn flag(&mut self, labels: &[(&str, &str)], value: bool) {
        self.labelled(labels, u8::from(value));
    }

    /// Omits an unknown value instead of reporting 0.
    fn optional(&mut self, labels: &[(&str, &str)], value: Option<u64>) {
        value.into_iter().for_each(|value| self.labelled(labels, value));
    }

    fn labelled(&mut self, labels: &[(&str, &str)], value: impl Display) {
        self.sample("", labels, value);
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let escape =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let pairs =
            Vec::from_iter(labels.iter().map(|(name, it)| format!("{name}=\"{}\"", escape(it))));
        let labels =
            if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _ = writeln!(self.text, "{}{suffix}{labels} {value}", self.name);
    }
}
