//! `doctor`: diagnoses the minion and its connection to each master, and suggests fixes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return};
use brine_transport::Address;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::client::{Connector, Finding, diagnose, is_draining};
use crate::exec::{self, CallContext, ExecSettings, Process, functions};
use crate::resources::readers::error::SinkError;

functions! {
    impl Doctor;
}

pub(crate) const DOCTOR: &str = "doctor";

/// Timeout for each step when `doctor` runs as a job.
const STEP_TIMEOUT: Duration = Duration::from_secs(2);

/// An event that has been queued for this many seconds counts as stuck.
const STUCK_SECONDS: u64 = 10;

#[derive(Deserialize)]
struct Doctor {}

impl Function<CallContext, Return> for Doctor {
    const NAME: &str = DOCTOR;
    const HELP: &str = "Checks the daemon and its sources, and the name, port, key, sign-on and \
        outbox for each master. If a check fails, it suggests a fix and returns a failure.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let (time_limit, is_local) = match ctx.process {
            Process::OneShot { timeout, local } => (timeout, local),
            Process::Daemon(_) => (STEP_TIMEOUT, false),
        };
        let settings = ctx.settings.clone();
        let call = Arc::new(Call { function: "status.masters".into(), ..Call::default() });
        let reply = ctx.call_daemon(call.clone()).await?;
        let is_running = reply.is_some() || matches!(ctx.process, Process::Daemon(_));
        let status = match reply {
            Some(reply) => reply,
            None => exec::run(Call::clone(&call), ctx).await,
        };

        let mut local_findings = vec![match is_running {
            true if is_draining(&settings.paths.data) => Finding::failed(
                "service",
                "brine-minion was stopped, and is finishing its jobs with its old settings",
                "wait for those that `brine-call saltutil.running` shows",
            ),
            true => Finding::ok("service", "brine-minion is running"),
            false => Finding::failed(
                "service",
                "brine-minion is not running, so this host takes no jobs",
                "start it, for example with: systemctl start brine-minion",
            ),
        }];
        if status.retcode != 0 {
            let why = status.value.as_str().unwrap_or_default().trim_start_matches("ERROR: ");
            local_findings.push(Finding::failed(
                "outbox",
                why,
                "check the disk and the owner of cachedir",
            ));
        }
        let connector = Connector::new(&settings.masters, None);
        local_findings.extend(
            connector.as_ref().err().map(|why| Finding::from_error("key", &format!("{why:#}"))),
        );

        let mut masters = Vec::new();
        if let (Ok(connector), false) = (connector, is_local) {
            let tasks = Vec::from_iter(settings.masters.addresses.iter().cloned().map(|at| {
                let connector = connector.clone();
                tokio::spawn(async move { (diagnose(&at, &connector, time_limit).await, at) })
            }));
            for task in tasks {
                let (mut findings, address) = task.await?;
                if status.retcode == 0 {
                    check_link_status(&address, &status.value, &mut findings);
                }
                masters.push((format!("master {address}"), findings));
            }
        }
        // A daemon that is connected to a master has already read the sources.
        if !masters.iter().flat_map(|(_, all)| all).any(|it| it.check.starts_with("source")) {
            let settings = settings.clone();
            local_findings.extend(blocking(move || read_sources(&settings)).await);
        }

        let all = Vec::from_iter(
            [(format!("minion {}", settings.id), local_findings)].into_iter().chain(masters),
        );
        let is_healthy = all.iter().flat_map(|(_, findings)| findings).all(|finding| finding.ok);
        let value =
            Map::from_iter(all.into_iter().map(|(subject, findings)| (subject, json!(findings))));
        Ok(Return { value: value.into(), retcode: (!is_healthy).into() })
    }
}

/// Adds findings from one master's `status.masters` entry to those of the connection checks.
fn check_link_status(address: &Address, status: &Value, findings: &mut Vec<Finding>) {
    let is_reachable = findings.iter().all(|finding| finding.ok);
    let Some(link) = status.get(&address.to_string()) else {
        let found = "the daemon was started before the settings named this master";
        return findings.push(Finding::failed("session", found, "restart brine-minion"));
    };
    findings.extend(match link["state"].as_str() {
        Some("connected") => Some(Finding::ok("session", format!("up for {} s", link["age"]))),
        Some("standby") => Some(Finding::ok("session", "another master is in use, under failover")),
        Some("connecting") if is_reachable => {
            let why = link["error"].as_str().unwrap_or("it is signing on");
            let advice = "it tries again by itself; if this persists, see its log";
            Some(Finding::failed("session", format!("the daemon has none: {why}"), advice))
        }
        _ => None,
    });

    let (events, oldest) = (&link["backlog"]["events"], link["backlog"]["oldest"].as_u64());
    let found = format!("{events} events wait, the oldest for {} s", oldest.unwrap_or(0));
    findings.push(match (link["connected"] == true, is_reachable) {
        _ if *events == 0 => Finding::ok("outbox", "no event waits"),
        (true, _) if oldest < Some(STUCK_SECONDS) => Finding::ok("outbox", found),
        (true, _) => Finding::failed("outbox", found, "run there: brine-run status"),
        (false, true) => {
            Finding::failed("outbox", found, "the daemon sends them once it has a session")
        }
        (false, false) => {
            Finding::failed("outbox", found, "they are sent once the master is reached")
        }
    });

    let inventories = link["inventories"].as_object().into_iter().flatten();
    findings.extend(inventories.filter_map(|(rtype, inventory)| {
        let check = format!("source {rtype}");
        Some(match (inventory["error"].as_str(), inventory["count"].as_u64()) {
            (Some(why), _) => Finding::failed(&check, why, SOURCE_ADVICE),
            _ if rtype == "minion" => return None,
            (None, Some(count)) => Finding::ok(&check, format!("{count} are registered")),
            (None, None) => Finding::ok(&check, "it is being read or registered"),
        })
    }));
}

const SOURCE_ADVICE: &str = "correct that, and run: brine-call saltutil.refresh_resources";

fn read_sources(settings: &ExecSettings) -> Vec<Finding> {
    let sources = settings.sources.get();
    let findings = sources.iter().map(|(rtype, source)| {
        let (check, mut count) = (format!("source {rtype}"), 0_u64);
        let read = source.read(&settings.id, &mut |record, _| {
            count += 1;
            record.check(&mut Vec::new()).map_err(SinkError::Record)
        });
        match read {
            Ok(()) => Finding::ok(&check, format!("{source} gives {count} records")),
            Err(why) => Finding::failed(&check, why, SOURCE_ADVICE),
        }
    });
    findings.collect()
}
