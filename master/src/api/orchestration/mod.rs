//! The master as the host of an orchestration. Every call passes through [`handle`](super::handle),
//! as the run's principal.

mod events;
mod fleet;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use brine_access::{Need, Principal, Who};
use brine_matchers::Nodegroups;
use brine_orchestration::{ActionKind, EventReader, Fleet, Host, OrchestrationSettings, Trust};
use brine_runtime::arguments::bind;
use brine_runtime::clock::Timestamp;
use brine_runtime::secrets;
use brine_runtime::terminal::sanitize;
use brine_sls::pillar::Subject;
use brine_sls::render::Gpg;
use brine_sls::settings::TreeSettings;
use brine_sls::tree::{Layers, Tree};
use brine_wire::Call;
use brine_wire::minion::events::escape_tag_part;
use brine_wire::minion::jobs::Jid;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value, json};
use tokio::runtime::Handle;

use super::python_client::ClientJob;
use super::reactor_client::collect_reply;
use super::request::Request;
use super::wheel::WheelCall;
use super::{Master, decision};
use crate::audit::{masked, masked_call};
use crate::content::files::Files;
use crate::content::git::Commits;

struct RunHost {
    master: Master,
    principal: Principal,
    jid: Jid,
    started: Timestamp,
    commits: Commits,
    runtime: Handle,
    /// The file server at the run's commits.
    files: OnceLock<Files>,
}

/// Call this on the runtime, and use the result on other threads. `started` is when the run first
/// started.
pub(crate) fn host(
    master: &Master,
    principal: Principal,
    jid: Jid,
    started: Timestamp,
    commits: Commits,
) -> Arc<dyn Host> {
    let (master, runtime, files) = (master.clone(), Handle::current(), OnceLock::new());
    Arc::new(RunHost { master, principal, jid, started, commits, runtime, files })
}

impl RunHost {
    fn pinned_files(&self) -> Result<&Files> {
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let files = self.runtime.block_on(self.master.files.at(&self.commits))?;
        Ok(self.files.get_or_init(|| files))
    }

    fn answer(&self, request: Request) -> Result<Value> {
        let reply = collect_reply(&self.master, self.principal.clone(), request, Some(usize::MAX));
        self.runtime.block_on(Box::pin(reply))
    }

    fn publish(&self, tag: String, mut body: Value) {
        secrets::mask(&mut body);
        self.master.events.publish(tag, self.with_depth(body));
    }

    fn with_depth(&self, mut body: Value) -> Value {
        if let Some(depth) = self.principal.reaction_depth {
            body["reaction_depth"] = depth.into();
        }
        body
    }

    fn start_tag(&self) -> String {
        format!("brine/run/{}/start", self.jid)
    }
}

impl Host for RunHost {
    fn id(&self) -> &str {
        &self.master.orchestration_id
    }

    fn settings(&self) -> &OrchestrationSettings {
        &self.master.orchestration
    }

    fn trust(&self) -> Result<Trust> {
        let rights = self.master.rights(&self.principal)?;
        let is_reaction = matches!(self.principal.who, Who::Reactor { .. } | Who::Hook { .. });
        Ok(Trust {
            has_full_rights: rights.is_full(),
            sees_pillar: rights.is_full() || rights.hosts_for_function("pillar.items").is_all(),
            has_untrusted_arguments: is_reaction || !rights.is_full(),
        })
    }

    fn admit(&self, kind: ActionKind, call: &Call) -> Result<()> {
        let rights = self.master.rights(&self.principal)?;
        Ok(match kind {
            ActionKind::Job => decision::job(call, &rights),
            ActionKind::Runner => rights.runner(call, self.master.need_of(&call.function)),
            ActionKind::Wheel => rights.wheel(call, Need::Granted),
        }?)
    }

    fn environments(&self) -> Result<Vec<(String, Revision)>> {
        self.runtime.block_on(self.pinned_files()?.revisions())
    }

    fn files(&self, environment: &str) -> Result<Arc<dyn Tree>> {
        let open = |tree: &Layers| Ok(Arc::new(Layers(tree.0.clone())) as Arc<dyn Tree>);
        self.runtime.block_on(self.pinned_files()?.with_tree(environment.into(), None, open))
    }

    fn tree_settings(&self) -> TreeSettings {
        self.master.files.tree_settings().clone()
    }

    fn gpg(&self) -> Gpg {
        self.master.pillars.gpg()
    }

    fn nodegroups(&self) -> Arc<Nodegroups> {
        self.master.nodegroups.get()
    }

    fn pillar(&self, subject: Subject) -> Result<Map> {
        let pillars = self.runtime.block_on(self.master.pillars.at(&self.commits))?;
        let pillar = self.runtime.block_on(pillars.show(subject))?;
        secrets::register(pillar.secrets());
        Ok(pillar.into_values())
    }

    fn local_dir(&self) -> PathBuf {
        self.master.paths.data.join("local")
    }

    fn runner(&self, call: &Call) -> Result<Value> {
        self.answer(Request::Run { call: call.clone(), wants_json: false })
    }

    fn wheel(&self, call: &Call) -> Result<Value> {
        self.answer(Request::Wheel(WheelCall::new(call.clone())))
    }

    fn job(&self, call: &Call) -> Result<Value> {
        let results = bind::<ClientJob>(call)?.submit(&self.master, &self.principal, true);
        Ok(self.runtime.block_on(Box::pin(results))?.returns.into())
    }

    fn fleet(&self) -> &dyn Fleet {
        self
    }

    fn is_minion(&self, id: &str) -> bool {
        id.parse::<brine_wire::MinionId>().is_ok_and(|id| self.master.keys.accepted().contains(&id))
    }

    fn publish_arguments(&self, mut fields: Value, call: &Call) {
        let Call { args, kwargs, .. } = masked_call(call);
        let arg = Vec::from_iter(args.into_iter().map(|it| it.value));
        let kwarg = Map::from_iter(kwargs.into_iter().map(|(name, it)| (name, it.value)));
        fields["args"] = json!({"arg": arg, "kwarg": kwarg});
        self.publish(format!("salt/run/{}/args", self.jid), fields);
    }

    fn publish_result(&self, name: &str, result: &Value) {
        let (jid, id, name) = (self.jid, escape_tag_part(&self.id()), sanitize(name));
        self.publish(
            format!("salt/state_result/{jid}/{id}/{name}"),
            json!({"ret": masked(result)}),
        );
    }

    fn mark_start(&self) -> Result<()> {
        let body = self.with_depth(json!({"jid": self.jid.to_string()}));
        self.master.events.publish_to_cluster(self.start_tag(), body, None);
        self.runtime.block_on(self.master.events.flush())
    }

    fn events(&self, tags: &str) -> Result<Box<dyn EventReader + '_>> {
        Ok(Box::new(self.runtime.block_on(events::RunEvents::open(self, tags))?))
    }
}
