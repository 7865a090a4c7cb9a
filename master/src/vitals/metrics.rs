//! The vitals in Prometheus's text format. No label's value is a minion's to choose.

use std::fmt::{Display, Write};

use super::{Jobs, Minions, Queries, Resources, STARTED, Vitals};

#[derive(Default)]
struct Page {
    text: String,
    /// The metric that is being written.
    name: &'static str,
}

impl Vitals {
    pub(super) fn metrics(&self) -> String {
        let (mut page, process) = (Page::default(), &self.process);
        page.gauge("brine_build_info", "The release.").labelled(&[("version", self.version)], 1);
        page.gauge("brine_ready", "Whether /readyz succeeds.").flag(&[], self.ready);
        page.gauge("brine_reload_failed", "Whether the last reload found wrong settings.")
            .flag(&[], process.reload_failed);
        page.counter("brine_storage_write_failures_total", "Commits that the disk refused.")
            .value(process.writes_failed);
        page.gauge("brine_storage_free_bytes", "Room on the disk of the stored data.")
            .known(&[], process.disk_free_bytes);
        page.gauge("process_resident_memory_bytes", "Resident memory, with the mapped index.")
            .known(&[], process.resident_bytes);
        page.gauge("process_start_time_seconds", "When the master started, since 1970.")
            .value(STARTED.0 / 1_000_000);
        self.minions.write(&mut page);
        self.resources.write(&mut page);
        self.queries.write(&mut page);
        self.jobs.write(&mut page);
        page.counter("brine_events_logged_total", "Events that this disk has ever logged.")
            .value(self.events.logged);
        page.gauge(
            "brine_reactor_lag_events",
            "Logged events that the reactor has yet to deal with.",
        )
        .known(&[], self.events.reactor_lag);
        self.write_cluster(&mut page);
        self.write_git(&mut page);
        page.text
    }

    fn write_cluster(&self, page: &mut Page) {
        let peers = || self.cluster.peers.iter().map(|(id, peer)| (id.as_str(), peer));
        page.gauge("brine_cluster_planned_members", "How many masters there are meant to be.")
            .value(self.cluster.planned);
        page.gauge(
            "brine_cluster_quorum",
            "Whether this is a full member with a quorum and a leader.",
        )
        .flag(&[], self.cluster.has_quorum);
        page.gauge("brine_cluster_peer_up", "Whether the peer answers.");
        peers().for_each(|(id, peer)| page.flag(&[("peer", id)], peer.connected));
        page.gauge("brine_replication_lag_events", "Events of this log that the peer lacks.");
        peers().for_each(|(id, peer)| page.known(&[("peer", id)], peer.event_lag));
        page.gauge(
            "brine_replication_lag_slots",
            "Slots and chunks of a bank that the peer lacks.",
        );
        for (id, peer) in peers() {
            for (bank, lag) in &peer.lag {
                page.labelled(&[("peer", id), ("bank", bank)], lag);
            }
        }
    }

    fn write_git(&self, page: &mut Page) {
        let remotes = Vec::from_iter(self.git.iter().flat_map(|(purpose, remotes)| {
            remotes
                .iter()
                .map(|(name, it)| ([("purpose", *purpose), ("remote", name.as_str())], it))
        }));
        page.gauge(
            "brine_git_age_seconds",
            "Time since the remote confirmed the commit that is served.",
        );
        remotes.iter().for_each(|(labels, remote)| page.known(labels, remote.age));
        page.gauge("brine_git_failing", "Whether the remote's last update failed.");
        remotes.iter().for_each(|(labels, remote)| page.flag(labels, remote.error.is_some()));
    }
}

impl Minions {
    fn write(&self, page: &mut Page) {
        page.gauge("brine_keys", "Minions' keys.");
        page.labelled(&[("state", "accepted")], self.accepted);
        page.labelled(&[("state", "pending")], self.pending);
        page.gauge("brine_sessions", "Minion services that have a session here.")
            .value(self.sessions);
        page.gauge("brine_connections", "Connections to the port for minions.")
            .value(self.connections);
        page.gauge(
            "brine_connections_limit",
            "Connections that the limit on open files has room for.",
        )
        .value(self.room);
        page.counter("brine_sign_ons_total", "Sign-ons of services and one-shot calls.");
        page.labelled(&[("outcome", "accepted")], self.sign_ons);
        page.labelled(&[("outcome", "unaccepted")], self.sign_ons_unaccepted);
    }
}

impl Resources {
    fn write(&self, page: &mut Page) {
        page.gauge("brine_resources", "Registered resources of all types.").value(self.total());
        page.counter("brine_registrations_total", "Inventories from minions and peers.");
        page.labelled(&[("outcome", "committed")], self.registrations);
        page.labelled(&[("outcome", "failed")], self.registrations_failed);
        page.counter("brine_registration_chunks_total", "Chunks that were stored.")
            .value(self.chunks);
        page.gauge("brine_registrations_open", "Registrations under way.").value(self.registering);
        page.gauge("brine_inventories_failing", "Inventories with an error.").value(self.failing);
    }
}

impl Queries {
    fn write(&self, page: &mut Page) {
        page.begin("brine_query_duration_seconds", "histogram", "Time to resolve a target.");
        for (bound, count) in &self.within {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            page.sample("_bucket", &[("le", &bound)], count);
        }
        page.sample("_sum", &[], self.seconds);
        page.sample("_count", &[], self.count);
    }
}

impl Jobs {
    fn write(&self, page: &mut Page) {
        page.counter("brine_jobs_started_total", "Jobs that this master was asked for.")
            .value(self.started);
        page.gauge("brine_jobs_open", "Jobs that wait for a target.").value(self.open);
        page.counter("brine_job_returns_total", "Returns of minions and resources.");
        page.labelled(&[("outcome", "succeeded")], self.succeeded);
        page.labelled(&[("outcome", "failed")], self.failed);
    }
}

impl Page {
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

    /// What is not known is left out, and not shown as 0.
    fn known(&mut self, labels: &[(&str, &str)], value: Option<u64>) {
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
