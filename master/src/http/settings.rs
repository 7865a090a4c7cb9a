//! The setting `api`, which Salt calls `rest_cherrypy` or `rest_tornado`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use brine_http::CertificateFiles;
use brine_matchers::Nodegroups;
use brine_runtime::config::{OneOrMany, Settings};
use brine_runtime::settings;
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::webhooks::Webhooks;

/// salt-api's options that only tune or log its web server.
const IGNORED_OPTIONS: &str = "backlog collect_stats debug expire_responses log_access_file
    log_error_file num_processes queue_size socket_queue_size thread_pool";

/// The first segments of the paths that the settings cannot move.
const FIXED_ROUTES: &str =
    "console events favicon.ico jobs keys login logout minions run stats token v1";

settings! {
    struct Section {
        /// Serves the HTTP API, as in `{host: 127.0.0.1, port: 8000}`. It uses TLS, with `ssl_crt`
        /// and `ssl_key` or a certificate of its own making, unless `disable_ssl` is true.
        api: Option<Options> = None,
        /// Salt's name for `api`.
        rest_cherrypy: Option<Options> = None,
        /// Salt's other name for `api`.
        rest_tornado: Option<Options> = None,
        /// The clients that salt-api's routes may use: local, local_async, local_batch,
        /// local_subset, runner, runner_async, wheel and wheel_async.
        netapi_enable_clients: Vec<ClientKind> = Vec::new(),
    }
}

/// What salt-api calls a client: a kind of call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ClientKind {
    Local,
    LocalAsync,
    LocalBatch,
    LocalSubset,
    Runner,
    RunnerAsync,
    Wheel,
    WheelAsync,
    /// Salt's settings may list it, but it cannot be used.
    Ssh,
}

#[derive(Debug, Clone, Deserialize)]
struct Options {
    #[serde(alias = "address")]
    host: Option<String>,
    port: Option<u16>,
    disable_ssl: Option<bool>,
    ssl_crt: Option<PathBuf>,
    ssl_key: Option<PathBuf>,
    ssl_chain: Option<PathBuf>,
    max_request_body_size: Option<u32>,
    authorized_ips: Option<OneOrMany<String>>,
    trusted_proxies: Option<OneOrMany<String>>,
    cors_origin: Option<OneOrMany<String>>,
    enable_sessions: Option<bool>,
    stats_disable_auth: Option<bool>,
    webhook_url: Option<String>,
    webhook_disable_auth: Option<bool>,
    webhooks: Option<Webhooks>,
    app: Option<PathBuf>,
    app_path: Option<String>,
    r#static: Option<PathBuf>,
    static_path: Option<String>,
    favicon: Option<PathBuf>,
    root_prefix: Option<String>,
    websockets: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

pub(crate) struct ApiSettings {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(super) disable_ssl: bool,
    /// `None` if the master makes its own.
    pub(super) certificate: Option<CertificateFiles>,
    pub(super) max_body_bytes: usize,
    /// Empty if every address is admitted.
    pub(super) authorized_ips: Vec<IpNet>,
    pub(super) trusted_proxies: Vec<IpNet>,
    pub(super) cors_origins: Vec<String>,
    pub(super) clients: Vec<ClientKind>,
    pub(super) enable_sessions: bool,
    pub(super) stats_disable_auth: bool,
    /// Like the other paths, it starts with a slash and does not end with one.
    pub(super) webhook_url: String,
    pub(super) webhook_disable_auth: bool,
    pub(super) webhooks: Webhooks,
    pub(super) app: Option<PathBuf>,
    pub(super) app_path: String,
    pub(super) static_dir: Option<PathBuf>,
    pub(super) static_path: String,
    pub(super) favicon: Option<PathBuf>,
}

impl ApiSettings {
    /// `None` if the API is off.
    pub(crate) fn read(settings: &Settings, nodegroups: &Nodegroups) -> Result<Option<Self>> {
        let Section { api, rest_cherrypy, rest_tornado, netapi_enable_clients } =
            settings.section()?;
        let all = [("api", api), ("rest_cherrypy", rest_cherrypy), ("rest_tornado", rest_tornado)];
        let mut given = all.into_iter().filter_map(|(name, options)| Some((name, options?)));
        let Some((name, options)) = given.next() else { return Ok(None) };
        if let Some((other, _)) = given.next() {
            let why = format!("`{name}` is set too, and a master has one API; keep one of them");
            return Err(settings.invalid(other, why));
        }
        let invalid = |option: &str, why: &str| settings.invalid(&format!("{name}.{option}"), why);
        options.check_supported(&invalid)?;

        let file = |path: Option<PathBuf>| path.map(|path| settings.dir().join(path));
        let certificate = match (file(options.ssl_crt), file(options.ssl_key)) {
            (Some(certificate), key) => {
                let key = key.unwrap_or_else(|| certificate.clone());
                Some(CertificateFiles { certificate, key, chain: file(options.ssl_chain) })
            }
            (None, Some(_)) => return Err(invalid("ssl_key", "it needs ssl_crt")),
            (None, None) if options.ssl_chain.is_some() => {
                return Err(invalid("ssl_chain", "it needs ssl_crt"));
            }
            (None, None) => None,
        };
        let networks = |option: &str, texts: Option<OneOrMany<String>>| -> Result<Vec<IpNet>> {
            let parse = |text: &String| {
                let network =
                    text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(Into::into));
                network.map_err(|_| invalid(option, &format!("{text:?} is no address or network")))
            };
            texts.iter().flat_map(|texts| &texts.0).map(parse).collect()
        };
        let webhooks = options.webhooks.unwrap_or_default();
        webhooks
            .check(options.webhook_disable_auth == Some(true), nodegroups)
            .map_err(|(path, why)| invalid(&format!("webhooks.{path}"), &why))?;
        let mut taken = Vec::from_iter(FIXED_ROUTES.split(' ').map(str::to_owned));
        let mut path = |option: &str, chosen: Option<String>, default: &str| {
            route_path(chosen.as_deref().unwrap_or(default), &mut taken)
                .map_err(|why| invalid(option, why))
        };
        Ok(Some(Self {
            host: options.host.unwrap_or_else(|| "0.0.0.0".into()),
            port: options.port.unwrap_or(8000),
            disable_ssl: options.disable_ssl == Some(true),
            certificate,
            max_body_bytes: options.max_request_body_size.unwrap_or(4 << 20) as usize,
            authorized_ips: networks("authorized_ips", options.authorized_ips)?,
            trusted_proxies: networks("trusted_proxies", options.trusted_proxies)?,
            cors_origins: options.cors_origin.map(|origins| origins.0).unwrap_or_default(),
            clients: netapi_enable_clients,
            enable_sessions: options.enable_sessions != Some(false),
            stats_disable_auth: options.stats_disable_auth == Some(true),
            webhook_url: path("webhook_url", options.webhook_url, "hook")?,
            webhook_disable_auth: options.webhook_disable_auth == Some(true),
            webhooks,
            app: file(options.app),
            // The application is always at `/` too.
            app_path: path("app_path", options.app_path.filter(|it| it != "/"), "app")?,
            static_dir: file(options.r#static),
            static_path: path("static_path", options.static_path, "static")?,
            favicon: file(options.favicon),
        }))
    }
}

impl Options {
    fn check_supported(&self, invalid: &dyn Fn(&str, &str) -> anyhow::Error) -> Result<()> {
        let is_ignored = |name: &str| IGNORED_OPTIONS.split_whitespace().any(|it| it == name);
        let (option, why) = match self.others.keys().find(|name| !is_ignored(name)) {
            Some(name) if name == "api_acl" => {
                ("api_acl", "Brine does not tie users to addresses; see authorized_ips")
            }
            Some(name) => (name.as_str(), "the API has no such option"),
            None if self.root_prefix.as_ref().is_some_and(|prefix| prefix != "/") => {
                ("root_prefix", "the API is served only at /; let a proxy remove the prefix")
            }
            None if self.websockets == Some(true) => {
                ("websockets", "Brine has no WebSockets; use /events")
            }
            None if self.max_request_body_size == Some(0) => {
                ("max_request_body_size", "it must be above 0")
            }
            None => return Ok(()),
        };
        Err(invalid(option, why))
    }
}

/// Normalises a route's path, and adds its first segment to those that are `taken`.
fn route_path(text: &str, taken: &mut Vec<String>) -> Result<String, &'static str> {
    let text = text.trim_matches('/');
    let is_plain = |segment: &str| {
        !segment.is_empty()
            && segment.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    if !text.split('/').all(is_plain) {
        return Err("write a path such as /name, of letters, digits and ._-");
    }
    let first = text.split('/').next().unwrap_or_default().to_owned();
    if taken.contains(&first) {
        return Err("another route has this path");
    }
    taken.push(first);
    Ok(format!("/{text}"))
}
