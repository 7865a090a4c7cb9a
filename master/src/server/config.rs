//! The master's settings. Each component declares its own section, and [`Config`] collects them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use brine_access::Policy;
use brine_matchers::Nodegroups;
use brine_orchestration::OrchestrationSettings;
use brine_runtime::config::{Paths, Settings};
use brine_runtime::output::OutputSettings;
use brine_runtime::settings;
use brine_signin::Sources;
use brine_wire::MemberId;

use crate::api::wheel::PublicSettings;
use crate::audit::AuditSettings;
use crate::automation::reactor::Rules;
use crate::cluster::membership::{ClusterSettings, PeerConfig, Routing};
use crate::content::files::FileSettings;
use crate::content::git::GitSettings;
use crate::content::pillar::PillarSettings;
use crate::content::python::MasterPythonSettings;
use crate::events::LogSettings;
use crate::http::ApiSettings;
use crate::inventory::registry::RegistrySettings;
use crate::jobs::JobSettings;
use crate::mine::MineSettings;
use crate::minions::keys::KeySettings;
use crate::minions::sessions::SessionSettings;
use crate::query::fleet::SqlSettings;
use crate::query::targeting::Collectors;
use crate::tokens::TokenSettings;

settings! {
    struct MasterSettings {
        /// This master's name, which must be unique within a cluster. The default is the host name.
        id: Option<MemberId> = None,
        /// The address to listen on. `::` takes both IPv6 and IPv4.
        interface: IpAddr = IpAddr::from([0, 0, 0, 0]),
        /// The one port that minions connect to.
        ret_port: u16 = 4506,
        /// Named targets, for `-N` and `N@`.
        nodegroups: Nodegroups = Nodegroups::default(),
        /// For each resource type, the minions that collect the same inventory, so that any of them
        /// can serve it.
        resource_collectors: Collectors = Collectors::default(),
        /// The address on which to serve /healthz, /readyz and /metrics, such as 127.0.0.1:4580.
        /// There is no authentication.
        http_listen: Option<SocketAddr> = None,
    }
}

settings! {
    pub(crate) struct ClientSettings {
        /// The default of -t for brine and brine-cp, in seconds.
        timeout: u32 = 5,
        /// False makes --hide-timeout the default of brine.
        show_timeout: bool = true,
        /// Makes --show-jid the default of brine.
        show_jid: bool = false,
        /// Makes --summary the default of brine.
        cli_summary: bool = false,
    }
}

impl ClientSettings {
    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}

/// The settings that SIGHUP reloads.
pub(crate) const RELOADABLE: &[&str] = &[
    "nodegroups",
    "resource_collectors",
    "reactor",
    "reactor_queue",
    "reactor_max_depth",
    "reactor_storm_limit",
    "external_auth",
    "publisher_acl",
    "publisher_acl_blacklist",
    "permissive_acl",
    "sudo_acl",
    "token_expire",
    "token_expire_user_override",
];

pub(crate) struct Config {
    pub(crate) id: MemberId,
    pub(crate) interface: IpAddr,
    pub(crate) ret_port: u16,
    pub(crate) nodegroups: Nodegroups,
    pub(crate) policy: Policy,
    pub(crate) sources: Sources,
    pub(crate) tokens: TokenSettings,
    pub(crate) public: PublicSettings,
    pub(crate) collectors: Collectors,
    pub(crate) http_listen: Option<SocketAddr>,
    pub(crate) api: Option<ApiSettings>,
    pub(crate) paths: Paths,
    pub(crate) keys: KeySettings,
    pub(crate) registry: RegistrySettings,
    pub(crate) events: LogSettings,
    pub(crate) audit: AuditSettings,
    pub(crate) jobs: JobSettings,
    pub(crate) mine: MineSettings,
    pub(crate) sql: SqlSettings,
    pub(crate) pillar: PillarSettings,
    pub(crate) orchestration: OrchestrationSettings,
    pub(crate) orchestration_id: String,
    pub(crate) python: MasterPythonSettings,
    pub(crate) files: FileSettings,
    pub(crate) git: GitSettings,
    pub(crate) reactor: Rules,
    pub(crate) sessions: SessionSettings,
    pub(crate) peer_config: Option<PeerConfig>,
    pub(crate) routing: Routing,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let MasterSettings {
            id,
            interface,
            ret_port,
            nodegroups,
            resource_collectors,
            http_listen,
        } = settings.section()?;
        let pillar = PillarSettings::read(settings)?;
        let git = GitSettings::read(settings, &pillar.code.git_remotes)?;
        let reactor = Rules::read(settings, &nodegroups)?;
        // As in Salt, a default id differs from that of a minion on the same host.
        let suffix = if id.is_some() { "" } else { "_master" };
        let id = id.map_or_else(host_name, Ok)?;
        let config = Self {
            orchestration_id: format!("{id}{suffix}"),
            id,
            interface,
            ret_port,
            api: ApiSettings::read(settings, &nodegroups)?,
            policy: Policy::read(settings, &nodegroups)?,
            sources: Sources::read(settings)?,
            tokens: settings.section()?,
            public: PublicSettings::default(),
            nodegroups,
            collectors: resource_collectors,
            http_listen,
            paths: Paths::new(settings)?,
            keys: KeySettings::read(settings)?,
            registry: settings.section()?,
            events: settings.section()?,
            audit: AuditSettings::read(settings)?,
            jobs: settings.section()?,
            mine: settings.section()?,
            sql: settings.section()?,
            orchestration: settings.section()?,
            python: MasterPythonSettings::read(settings)?,
            pillar,
            files: FileSettings::read(settings, &git)?,
            git,
            reactor,
            sessions: settings.section()?,
            peer_config: settings.section::<ClusterSettings>()?.peer_config(settings)?,
            routing: Routing::read(settings)?,
        };
        settings.section::<OutputSettings>()?;
        settings.section::<ClientSettings>()?;
        settings.check_undeclared()?;
        Ok(Self { public: PublicSettings::read(settings, &config.id), ..config })
    }

    /// Like [`Config::read`], but also rejects a malformed nodegroup and an `autosign_file` that
    /// cannot be used. At startup, these fail only the targets and sign-ons that need them.
    pub(crate) fn read_strictly(settings: &Settings) -> Result<Self> {
        let config = Self::read(settings)?;
        config.keys.check()?;
        config.nodegroups.check(settings).map(|()| config)
    }
}

fn host_name() -> Result<MemberId> {
    let name = nix::unistd::gethostname()?;
    name.to_string_lossy().parse().context("the host's name cannot be this master's id; set `id`")
}
