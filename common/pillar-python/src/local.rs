//! Compiles a masterless minion's pillar.

use std::sync::Arc;

use anyhow::Result;
use brine_matchers::Nodegroups;
use brine_python::{Pool, PythonSettings};
use brine_runtime::config::{Paths, Settings};
use brine_sls::pillar::{self, Pillar, PillarError, Roots, Subject};
use brine_sls::tree::{EnvironmentRoots, Tree};
use brine_wire::value::Map;

use crate::{
    CodeSources, Environment, PILLAR_KINDS, PillarPythonSettings, PythonRun, python_options,
};

pub struct LocalPillar {
    settings: PillarPythonSettings,
    /// `None` without `pillar_python`.
    python: Option<Box<LocalPython>>,
}

struct LocalPython {
    pool: Pool,
    options: Arc<Map>,
    sources: CodeSources,
    file_roots: EnvironmentRoots,
}

impl LocalPillar {
    pub fn read(settings: &Settings) -> Result<Self> {
        let own = PillarPythonSettings::read(settings)?;
        if !own.git_remotes.is_empty() {
            return Err(settings.invalid("ext_pillar", "only a master has pillar from git"));
        }
        let python = own.is_enabled.then(|| LocalPython::read(settings).map(Box::new));
        Ok(Self { settings: own, python: python.transpose()? })
    }

    /// Blocks.
    pub fn compile(
        &self,
        roots: &Roots,
        subject: Subject,
        nodegroups: &Arc<Nodegroups>,
    ) -> Result<Pillar, PillarError> {
        let stages = self.settings.stages(roots.open()?, Vec::new());
        let Some(python) = &self.python else {
            return pillar::compile(&stages, subject, nodegroups, &roots.rules, None);
        };
        let environment = Environment {
            pool: python.pool.clone(),
            options: python.options.clone(),
            api: None,
            supervisor: None,
            timeout: Some(self.settings.timeout),
            is_runner: false,
        };
        let code = python.code().map_err(|why| PillarError::General(format!("{why:#}")))?;
        PythonRun::new(environment, code).compile(&stages, subject, nodegroups, &roots.rules)
    }
}

impl LocalPython {
    fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            pool: Pool::new(&settings.section::<PythonSettings>()?, &Paths::new(settings)?.data),
            options: python_options(settings).into(),
            sources: CodeSources::read(settings)?,
            file_roots: EnvironmentRoots::of_files(settings)?,
        })
    }

    fn code(&self) -> Result<brine_python::Code> {
        let tree = self.file_roots.open(self.sources.environment())?;
        let tree = tree.as_ref().map(|tree| tree as &dyn Tree);
        self.pool.store(&self.sources.files(tree, PILLAR_KINDS)?)
    }
}
