//! Salt's settings for pillar and files from git. A per-remote option overrides the global setting.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::{Seconds, Secret, Settings};
use brine_runtime::git_login::Login;
use brine_runtime::url::without_credentials;
use brine_runtime::{settings, yaml};
use brine_sls::tree::TreePath;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

settings! {
    struct RawSettings {
        /// The branch that maps to the base environment.
        git_pillar_base: String = "master".into(),
        /// The branch to use for a remote that specifies none.
        git_pillar_branch: String = "master".into(),
        /// The environment of every remote. By default it is derived from the branch.
        git_pillar_env: Option<String> = None,
        /// The directory in each remote that holds the pillar.
        git_pillar_root: String = String::new(),
        /// The branch that `__env__` falls back to when the remote has none for the environment.
        git_pillar_fallback: Option<String> = None,
        /// Let a remote include files from the other remotes in its environment.
        git_pillar_includes: bool = true,
        /// Seconds between updates of the pillar remotes.
        git_pillar_update_interval: Seconds = Seconds::new(60),
        /// The user for HTTP and HTTPS.
        git_pillar_user: Option<String> = None,
        /// That user's password or token.
        git_pillar_password: Option<Secret> = None,
        /// Allow a password over plain HTTP.
        git_pillar_insecure_auth: bool = false,
        /// The path of the SSH private key.
        git_pillar_privkey: Option<PathBuf> = None,
        /// That key's passphrase.
        git_pillar_passphrase: Option<Secret> = None,
        /// Check the certificates of HTTPS remotes.
        git_pillar_ssl_verify: bool = true,

        /// The remotes of the gitfs file server backend.
        gitfs_remotes: Vec<Value> = Vec::new(),
        /// The branch or tag that maps to the base environment.
        gitfs_base: String = "master".into(),
        /// The directory in each remote that is served.
        gitfs_root: String = String::new(),
        /// Where under salt:// the remotes' files appear.
        gitfs_mountpoint: String = String::new(),
        /// Seconds between updates of the gitfs remotes.
        gitfs_update_interval: Seconds = Seconds::new(60),
        /// The user for HTTP and HTTPS.
        gitfs_user: Option<String> = None,
        /// That user's password or token.
        gitfs_password: Option<Secret> = None,
        /// Allow a password over plain HTTP.
        gitfs_insecure_auth: bool = false,
        /// The path of the SSH private key.
        gitfs_privkey: Option<PathBuf> = None,
        /// That key's passphrase.
        gitfs_passphrase: Option<Secret> = None,
        /// Check the certificates of HTTPS remotes.
        gitfs_ssl_verify: bool = true,

        /// Seconds without progress after which a fetch is aborted.
        git_fetch_timeout: Seconds = Seconds::new(30),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RemoteOptions {
    env: Option<String>,
    base: Option<String>,
    all_saltenvs: Option<String>,
    fallback: Option<String>,
    root: Option<String>,
    mountpoint: Option<String>,
    update_interval: Option<Seconds>,
    user: Option<String>,
    password: Option<Secret>,
    insecure_auth: Option<bool>,
    privkey: Option<PathBuf>,
    passphrase: Option<Secret>,
    ssl_verify: Option<bool>,
    /// Accepted for compatibility with Salt, and ignored: a mirror is identified by its URL, and
    /// ssh derives the public key.
    #[serde(rename = "name")]
    _name: Option<String>,
    #[serde(rename = "pubkey")]
    _pubkey: Option<String>,
}

/// A URL with its credentials. `Display` hides any password in the URL.
#[derive(Clone)]
pub(super) struct Remote {
    url: Secret,
    pub(super) login: Option<(String, Secret)>,
    pub(super) key: Option<PathBuf>,
    pub(super) passphrase: Option<Secret>,
    pub(super) ssl_verify: bool,
    pub(super) interval: Seconds,
}

/// One entry of `ext_pillar` or `gitfs_remotes`. Several may use the same remote.
pub(super) struct Mount {
    pub(super) remote: Remote,
    /// The branch or tag for every environment. If `None`, each environment uses the ref of the
    /// same name.
    pub(super) branch: Option<String>,
    /// The branch or tag that maps to the base environment.
    pub(super) base: String,
    pub(super) fallback: Option<String>,
    /// If set, the only environment that this mount serves.
    pub(super) environment: Option<String>,
    pub(super) root: TreePath,
    pub(super) mountpoint: TreePath,
}

pub(crate) struct GitSettings {
    pub(super) pillar: Vec<Mount>,
    pub(super) pillar_includes: bool,
    pub(super) files: Vec<Mount>,
    pub(super) stall_timeout: Seconds,
}

impl GitSettings {
    /// `pillar_remotes` are those of `ext_pillar`.
    pub(crate) fn read(settings: &Settings, pillar_remotes: &[Value]) -> Result<Self> {
        let raw: RawSettings = settings.section()?;
        let invalid = |key| move |why: anyhow::Error| settings.invalid(key, format!("{why:#}"));
        let pillar: Result<_> = pillar_remotes.iter().map(|it| raw.pillar(it)).collect();
        let files: Result<_> = raw.gitfs_remotes.iter().map(|it| raw.files(it)).collect();
        Ok(Self {
            pillar: pillar.map_err(invalid("ext_pillar"))?,
            pillar_includes: raw.git_pillar_includes,
            files: files.map_err(invalid("gitfs_remotes"))?,
            stall_timeout: raw.git_fetch_timeout,
        })
    }

    pub(crate) fn has_files(&self) -> bool {
        !self.files.is_empty()
    }
}

impl RawSettings {
    fn pillar(&self, entry: &Value) -> Result<Mount> {
        let (words, options) = parse_entry(entry)?;
        let (branch, url) =
            words.split_once(char::is_whitespace).unwrap_or((&self.git_pillar_branch, words));
        let defaults = RemoteOptions {
            env: self.git_pillar_env.clone(),
            base: Some(self.git_pillar_base.clone()),
            fallback: self.git_pillar_fallback.clone(),
            root: Some(self.git_pillar_root.clone()),
            update_interval: Some(self.git_pillar_update_interval),
            user: self.git_pillar_user.clone(),
            password: self.git_pillar_password.clone(),
            insecure_auth: Some(self.git_pillar_insecure_auth),
            privkey: self.git_pillar_privkey.clone(),
            passphrase: self.git_pillar_passphrase.clone(),
            ssl_verify: Some(self.git_pillar_ssl_verify),
            ..RemoteOptions::default()
        };
        let mut mount = options.mount(url.trim(), defaults)?;
        if branch != "__env__" {
            let default_env = if branch == mount.base { "base" } else { branch };
            mount.environment.get_or_insert_with(|| default_env.into());
            // A fallback would hide a missing branch.
            (mount.branch, mount.fallback) = (Some(branch.into()), None);
        }
        Ok(mount)
    }

    fn files(&self, entry: &Value) -> Result<Mount> {
        let (url, options) = parse_entry(entry)?;
        ensure!(options.env.is_none(), "`env` is an option of pillar remotes");
        let defaults = RemoteOptions {
            base: Some(self.gitfs_base.clone()),
            root: Some(self.gitfs_root.clone()),
            mountpoint: Some(self.gitfs_mountpoint.clone()),
            update_interval: Some(self.gitfs_update_interval),
            user: self.gitfs_user.clone(),
            password: self.gitfs_password.clone(),
            insecure_auth: Some(self.gitfs_insecure_auth),
            privkey: self.gitfs_privkey.clone(),
            passphrase: self.gitfs_passphrase.clone(),
            ssl_verify: Some(self.gitfs_ssl_verify),
            ..RemoteOptions::default()
        };
        options.mount(url, defaults)
    }
}

/// Parses a remote entry: a string, or a map from that string to its options.
fn parse_entry(entry: &Value) -> Result<(&str, RemoteOptions)> {
    let (text, options) = match entry {
        Value::String(text) => (text.as_str(), &Value::Null),
        Value::Object(map) if map.len() == 1 => {
            map.iter().map(|(key, value)| (key.as_str(), value)).next().context("it is empty")?
        }
        _ => {
            bail!("a remote must be a string, or a string with a list of options indented under it")
        }
    };
    let mut merged = Map::new();
    for option in options.as_array().map_or(std::slice::from_ref(options), Vec::as_slice) {
        ensure!(option.is_object() || option.is_null(), "each option of a remote is NAME: VALUE");
        merged.extend(option.as_object().cloned().unwrap_or_default());
    }
    for (name, value) in &merged {
        let start = name.split(':').next().filter(|start| name != start);
        ensure!(
            start.is_none(),
            "the option {} needs a space after its colon",
            start.unwrap_or_default()
        );
        let single = Map::from_iter([(name.clone(), value.clone())]);
        yaml::convert::<RemoteOptions>(&single.into())
            .with_context(|| format!("the option {name}"))?;
    }
    Ok((text.trim(), yaml::convert(&merged.into())?))
}

impl RemoteOptions {
    fn mount(self, url: &str, defaults: Self) -> Result<Mount> {
        let non_empty = |text: Option<String>| text.filter(|text| !text.is_empty());
        let secret = |secret: Option<Secret>| secret.filter(|it| !it.expose().is_empty());
        let login =
            non_empty(self.user.or(defaults.user)).zip(secret(self.password.or(defaults.password)));
        let remote = Remote {
            url: url.to_owned().into(),
            login,
            key: self.privkey.or(defaults.privkey).filter(|key| !key.as_os_str().is_empty()),
            passphrase: secret(self.passphrase.or(defaults.passphrase)),
            ssl_verify: self.ssl_verify.or(defaults.ssl_verify) != Some(false),
            interval: self
                .update_interval
                .or(defaults.update_interval)
                .context("it has no interval")?,
        };
        ensure!(
            url.starts_with('/') || url.contains(':'),
            "{url:?} is neither a URL nor an absolute path"
        );
        // git would parse the start of such a login as the host, and print it.
        ensure!(
            !remote.login_in_url().is_some_and(|login| login.contains(['/', '?', '#'])),
            "{remote} has an `@` after a `/`, `?` or `#`; percent-encode them, or use `user` and `password`"
        );
        ensure!(
            remote.key.as_ref().is_none_or(|key| key.is_absolute()),
            "privkey must be an absolute path"
        );
        if let Some((user, password)) = &remote.login {
            ensure!(
                ![user, password.expose()].concat().contains(['\n', '\0']),
                "a user or password must be one line"
            );
            ensure!(
                !url.starts_with("http://")
                    || self.insecure_auth.or(defaults.insecure_auth) == Some(true),
                "the password of {remote} would be sent in the clear; use HTTPS, or set insecure_auth"
            );
        }
        let mountpoint = self.mountpoint.or(defaults.mountpoint).unwrap_or_default();
        Ok(Mount {
            remote,
            branch: non_empty(self.all_saltenvs),
            base: self.base.or(defaults.base).unwrap_or_default(),
            fallback: non_empty(self.fallback.or(defaults.fallback)),
            environment: non_empty(self.env.or(defaults.env)),
            root: TreePath::new(&self.root.or(defaults.root).unwrap_or_default())?,
            mountpoint: TreePath::new(mountpoint.trim_start_matches("salt://"))?,
        })
    }
}

impl Remote {
    pub(super) fn url(&self) -> &str {
        self.url.expose()
    }

    /// Returns the URL without its login, for git's command line, and that login.
    pub(super) fn split_url(&self) -> Result<(String, Option<Login>)> {
        Login::split_from(self.url())
    }

    pub(super) fn dir_name(&self) -> String {
        blake3::hash(self.url().as_bytes()).to_hex()[..32].to_owned()
    }

    /// Removes credentials from the URLs in `text`, including this remote's login even if it
    /// contains a space or a `/`.
    pub(super) fn redact(&self, text: &str) -> String {
        let replace = |login| text.replace(&format!("{login}@"), "");
        without_credentials(&self.login_in_url().map_or(text.into(), replace))
    }

    fn login_in_url(&self) -> Option<&str> {
        let (scheme, rest) = self.url().split_once("://")?;
        let is_http = scheme.to_lowercase().starts_with("http");
        rest.rsplit_once('@').map(|(login, _)| login).filter(|login| is_http || login.contains(':'))
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The query string may hold a token too.
        f.write_str(self.redact(self.url()).split('?').next().unwrap_or_default())
    }
}
