//! A fleet behind a load balancer, with a master whose journal can crash.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_matchers::{Nodegroups, TargetSpec};
use brine_runtime::locked::Locked;
use brine_sls::pillar::Subject;
use brine_sls::render::Gpg;
use brine_sls::settings::TreeSettings;
use brine_sls::tree::Tree;
use brine_wire::minion::jobs::Jid;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value, json};
use brine_wire::{Call, MinionId, ResourceType, Scope};

use crate::fleet::{Fleet, Hold, PlanUnits};
use crate::host::{ActionKind, EventReader, Host, OrchestrationSettings, Trust};
use crate::journal::{ActionKey, CallOutcome, Job, JobOutcome, Journal, Target, Targets, Verdict};

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Machine {
    pub(super) rack: usize,
    pub(super) is_unit: bool,
    pub(super) is_absent: bool,
    /// The actions that fail on it. With `unhealthy`, the change succeeds and the check fails.
    pub(super) faults: BTreeSet<&'static str>,
    pub(super) has_change: bool,
    pub(super) is_drained: bool,
    pub(super) is_broken: bool,
    /// The actions that have run for it.
    pub(super) history: Vec<String>,
}

#[derive(Clone, Default)]
pub(super) struct World {
    pub(super) machines: BTreeMap<String, Machine>,
    /// The targets of each job that made the change.
    pub(super) waves: Vec<Vec<String>>,
    pub(super) hold: Hold,
    pub(super) other_hold: Hold,
    /// The master stops after this many more writes.
    pub(super) writes_left: Option<usize>,
    pub(super) records: BTreeMap<ActionKey, Value>,
    pub(super) jobs: BTreeMap<ActionKey, JobOutcome>,
}

pub(super) struct Model {
    pub(super) world: Mutex<World>,
    settings: OrchestrationSettings,
}

impl World {
    fn write(&mut self) -> Result<()> {
        ensure!(self.writes_left != Some(0), "the master has stopped");
        self.writes_left = self.writes_left.map(|left| left - 1);
        Ok(())
    }

    /// Runs an action, and asserts what must hold at every moment.
    fn act(&mut self, action: &str, id: &str) -> Verdict {
        let had_quorum = self.has_quorum();
        let machine = self.machines.get_mut(id).expect("it is a target");
        assert!(!machine.is_absent, "{action} for {id}, which is absent");
        assert!(!machine.is_unit || self.hold.busy.contains(id), "{id} is not held");
        machine.history.push(action.into());
        let has_failed = machine.faults.contains(action);
        match action {
            "drain" => machine.is_drained |= !has_failed,
            "undrain" => {
                assert!(!machine.is_broken, "{id} is put back in service while broken");
                machine.is_drained &= has_failed;
            }
            "check" if machine.is_broken => {
                return Verdict::Returned { retcode: 0, value: json!({"error": "HTTP 500"}) };
            }
            "check" => {}
            _ => {
                assert!(machine.is_drained, "{action} on {id} while it is in service");
                machine.has_change = action == "app";
                machine.is_broken =
                    has_failed || action == "app" && machine.faults.contains("unhealthy");
            }
        }
        assert!(!had_quorum || self.has_quorum(), "{action} for {id} costs the quorum");
        Verdict::Returned { retcode: has_failed.into(), value: json!({}) }
    }

    fn has_quorum(&self) -> bool {
        let units = || self.machines.iter().filter(|(_, it)| it.is_unit);
        let is_up = |(id, it): &(&String, &Machine)| {
            let is_held = self.other_hold.busy.contains(id.as_str());
            !(it.is_absent || it.is_drained || it.is_broken || is_held)
        };
        units().filter(is_up).count() > units().count() / 2
    }

    fn ids(&self, is_wanted: fn(&Machine) -> bool) -> BTreeSet<MinionId> {
        self.machines
            .iter()
            .filter(|(_, it)| is_wanted(it))
            .map(|(id, _)| id.parse().unwrap())
            .collect()
    }
}

impl Model {
    pub(super) fn new(world: World) -> Arc<Self> {
        let settings = OrchestrationSettings::default();
        Arc::new(Self { world: Mutex::new(world), settings })
    }
}

impl Journal for Model {
    fn check(&self) -> Result<()> {
        ensure!(self.world.locked().writes_left != Some(0), "the master has stopped");
        Ok(())
    }

    /// The other rollout's wave ends while this one waits.
    fn sleep(&self, _: Duration) -> Result<()> {
        self.world.locked().other_hold = Hold::default();
        self.check()
    }

    fn wait_while_paused(&self) -> Result<()> {
        let world = self.world.locked();
        assert!(world.hold.busy.is_empty(), "a pause would keep other rollouts waiting");
        Ok(())
    }

    fn result(&self, _: &str) -> Option<Value> {
        None
    }

    fn begin_step(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn end_step(&self, _: &str, _: &Value) {}

    fn progress(&self, _: &str, _: Value) {}

    fn recorded(&self, key: &ActionKey) -> Option<Value> {
        self.world.locked().records.get(key).cloned()
    }

    fn record(&self, key: &ActionKey, value: Value) -> Result<()> {
        let mut world = self.world.locked();
        world.write()?;
        world.records.insert(key.clone(), value);
        Ok(())
    }

    fn targets(&self, spec: &TargetSpec, _: &Call, _: Option<u64>) -> Result<Targets> {
        let ids = match spec.text.as_str() {
            "*" => Vec::from_iter(self.world.locked().machines.keys().cloned()),
            "lb" => vec!["lb".to_owned()],
            _ => Vec::new(),
        };
        let target = |id: String| {
            let scope = Scope { minion: id.parse().unwrap(), rtype: ResourceType::minion() };
            Target { label: id.clone(), id, scope, detail: Value::Null }
        };
        Ok(Targets { found: ids.into_iter().map(target).collect(), unknown: BTreeSet::new() })
    }

    fn job(&self, key: &ActionKey, job: &Job) -> Result<JobOutcome> {
        let mut world = self.world.locked();
        if let Some(outcome) = world.jobs.get(key) {
            assert!(outcome.verdicts.keys().eq(job.targets.iter().map(|it| &it.label)), "{key:?}");
            return Ok(outcome.clone());
        }
        world.write()?;
        let action = job.call.args[0].value.as_str().unwrap().trim_end_matches(" $target");
        if action == "app" {
            world.waves.push(job.targets.iter().map(|it| it.id.clone()).collect());
        }
        let verdicts = job.targets.iter().map(|target| {
            (
                target.label.clone(),
                world.act(action, job.variables.get("target").unwrap_or(&target.id)),
            )
        });
        let outcome = JobOutcome { jid: Jid(0), verdicts: verdicts.collect(), is_cut_short: false };
        world.jobs.insert(key.clone(), outcome.clone());
        Ok(outcome)
    }

    fn runner(&self, _: &ActionKey, _: &Call) -> Result<CallOutcome> {
        unused()
    }

    fn wheel(&self, _: &ActionKey, _: &Call) -> Result<CallOutcome> {
        unused()
    }

    fn start_once(&self, _: &ActionKey) -> Result<bool> {
        unused()
    }
}

impl Fleet for Model {
    fn grain(&self, _: &TargetSpec, path: &str) -> Result<BTreeMap<(ResourceType, String), Value>> {
        let world = self.world.locked();
        let machines = world.machines.iter().filter(|_| path == "rack");
        Ok(machines
            .map(|(id, it)| ((ResourceType::minion(), id.clone()), it.rack.into()))
            .collect())
    }

    fn absent(&self, minions: BTreeSet<MinionId>) -> BTreeSet<MinionId> {
        &self.world.locked().ids(|it| it.is_absent) & &minions
    }

    fn plans(&self) -> Vec<PlanUnits> {
        let joined = self.world.locked().ids(|it| it.is_unit);
        vec![PlanUnits { name: "etcd".into(), planned: joined.len(), joined }]
    }

    fn hold(&self, _: &str, hold: &Hold) -> Result<()> {
        let mut world = self.world.locked();
        world.write()?;
        world.hold = hold.clone();
        Ok(())
    }

    fn other_holds(&self, _: &str) -> Result<Vec<Hold>> {
        Ok(vec![self.world.locked().other_hold.clone()])
    }
}

impl Host for Model {
    fn id(&self) -> &str {
        "m1_master"
    }

    fn settings(&self) -> &OrchestrationSettings {
        &self.settings
    }

    fn fleet(&self) -> &dyn Fleet {
        self
    }

    fn environments(&self) -> Result<Vec<(String, Revision)>> {
        Ok(Vec::new())
    }

    fn nodegroups(&self) -> Arc<Nodegroups> {
        Arc::default()
    }

    fn trust(&self) -> Result<Trust> {
        unused()
    }

    fn admit(&self, _: ActionKind, _: &Call) -> Result<()> {
        unused()
    }

    fn files(&self, _: &str) -> Result<Arc<dyn Tree>> {
        unused()
    }

    fn tree_settings(&self) -> TreeSettings {
        unreachable!()
    }

    fn gpg(&self) -> Gpg {
        unreachable!()
    }

    fn pillar(&self, _: Subject) -> Result<Map> {
        unused()
    }

    fn local_dir(&self) -> PathBuf {
        unreachable!()
    }

    fn runner(&self, _: &Call) -> Result<Value> {
        unused()
    }

    fn wheel(&self, _: &Call) -> Result<Value> {
        unused()
    }

    fn job(&self, _: &Call) -> Result<Value> {
        unused()
    }

    fn is_minion(&self, _: &str) -> bool {
        unreachable!()
    }

    fn publish_arguments(&self, _: Value, _: &Call) {}

    fn publish_result(&self, _: &str, _: &Value) {}

    fn mark_start(&self) -> Result<()> {
        unused()
    }

    fn events(&self, _: &str) -> Result<Box<dyn EventReader + '_>> {
        unused()
    }
}

fn unused<T>() -> Result<T> {
    bail!("a rollout does not use this")
}
