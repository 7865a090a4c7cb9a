//! The files, grains and pillar of a run, and its access to the master's own host.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use brine_runtime::secrets;
use brine_sls::data;
use brine_sls::pillar::{PillarContext, Subject};
use brine_sls::render::Gpg;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value};

use crate::host::Host;
use crate::local::LocalHost;
use crate::request::RunOptions;

pub(crate) struct Inputs {
    pub(crate) host: Arc<dyn Host>,
    pub(crate) options: RunOptions,
    pub(crate) environments: Vec<(String, Revision)>,
    /// The variable `opts` of templates.
    pub(crate) opts: Map,
    data: OnceLock<Data>,
}

pub(crate) struct Data {
    pub(crate) grains: Arc<Map>,
    pub(crate) pillar: Arc<SharedPillar>,
}

pub(crate) struct SharedPillar(pub(crate) PillarContext);

impl AsRef<Map> for SharedPillar {
    fn as_ref(&self) -> &Map {
        &self.0.pillar
    }
}

impl Inputs {
    pub(crate) fn new(host: Arc<dyn Host>, options: RunOptions) -> Result<Arc<Self>> {
        let subject = Subject::minion(host.id().parse()?, Map::new(), options.pillarenv.clone());
        let mut opts = PillarContext::without_pillar(subject, host.nodegroups()).settings();
        opts.insert("test", options.test.into());
        opts.insert("saltenv", options.saltenv.as_deref().unwrap_or("base").into());
        opts.insert("__role", "master".into());
        opts.insert("failhard", host.settings().failhard.into());
        let environments = host.environments()?;
        Ok(Arc::new(Self { host, options, environments, opts, data: OnceLock::new() }))
    }

    /// Compiled at the first use, so that a file without a template does not depend on the pillar.
    pub(crate) fn data(&self) -> Result<&Data> {
        if let Some(data) = self.data.get() {
            return Ok(data);
        }
        let data = self.compile_data()?;
        Ok(self.data.get_or_init(|| data))
    }

    pub(crate) fn has_read_data(&self) -> bool {
        self.data.get().is_some()
    }

    fn compile_data(&self) -> Result<Data> {
        let (host, sees_pillar) = (&*self.host, self.host.trust()?.sees_pillar);
        let mut grains = if sees_pillar { LocalHost::new(host).grains()? } else { Map::new() };
        grains.insert("id", host.id().into());
        let subject =
            Subject::minion(host.id().parse()?, grains.clone(), self.options.pillarenv.clone());
        let mut pillar = Value::from(match sees_pillar {
            true => host.pillar(subject.clone()).context("the master's pillar does not compile")?,
            false => Map::new(),
        });
        let mut given = Value::from(self.options.pillar.clone());
        if self.options.is_encrypted {
            ensure!(sees_pillar, "`pillar_enc` needs a rule for pillar.items on all hosts");
            let mut decrypted = Vec::new();
            host.gpg().decrypt_data(&mut given, &mut decrypted).context("in `pillar`")?;
            secrets::register(decrypted);
        }
        data::merge(&mut pillar, given);
        let mut context = PillarContext::without_pillar(subject, host.nodegroups());
        context.pillar = pillar.as_object().cloned().unwrap_or_default();
        Ok(Data { grains: grains.into(), pillar: SharedPillar(context).into() })
    }

    /// The master's keys decrypt any minion's pillar, so others get a directory without keys.
    pub(crate) fn gpg(&self) -> Gpg {
        match self.host.trust().is_ok_and(|trust| trust.sees_pillar) {
            true => self.host.gpg(),
            false => Gpg::new("/dev/null/only-for-users-who-see-all-pillars".into()),
        }
    }

    /// The only way to run `what` on the master's own host.
    pub(crate) fn local(&self, what: &str) -> Result<LocalHost<'_>> {
        ensure!(
            self.host.settings().orchestrate_local_states,
            "{what} would run on the master's own host, which needs `orchestrate_local_states: true`"
        );
        ensure!(
            self.host.trust()?.has_full_rights,
            "{what} would run on the master's own host, which needs full rights"
        );
        Ok(LocalHost::new(&*self.host))
    }
}
