//! The `pkg.*` functions that install, remove, upgrade and hold packages.

mod groups;
mod queries;
mod repos;

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::{Keywords, bind_named};
use brine_runtime::config::OneOrMany;
use brine_system::packages::{
    ActionResult, Apt, Kind, Options, PackageItem, PackageManager, PackageSpec, Plan, Release,
    Upgrade, VersionSpec, packages,
};
use brine_wire::value::{Map, Value, json};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Installs or upgrades packages, and returns the old and new version of all that changed. It
    /// also takes `downloadonly`, and the options of the state `pkg.installed`.
    "pkg.install"(
        ctx,
        name: Option<String>,
        #[serde(default)] refresh: bool,
        fromrepo: Option<Release>,
        #[serde(default)] skip_verify: bool,
        debconf: Option<String>,
        pkgs: Option<Vec<PackageItem>>,
        sources: Option<Vec<PackageItem>>,
        #[serde(default)] reinstall: bool,
        version: Option<String>,
        kwargs: Keywords,
    ) {
        let specs =
            PackageSpec::all(name.as_deref(), version.as_deref(), pkgs.as_deref(), sources.as_deref())?;
        let options = Options { fromrepo, skip_verify, reinstall, ..options(ctx, kwargs)? };
        if let Some(url) = debconf.filter(|_| matches!(Kind::of_host(), Ok(Kind::Apt))) {
            ctx.call_with("debconf.set_file", [url.into()], [])?;
        }
        install(ctx, specs, &options, refresh)
    }

    /// Removes packages, and keeps their configuration files. A name may be a glob.
    "pkg.remove"(ctx, name: Option<String>, pkgs: Option<Vec<Value>>, version: Option<String>, kwargs: Keywords) {
        uninstall(ctx, named(name, pkgs)?, version, false, &options(ctx, kwargs)?)
    }

    /// Removes packages and their configuration files. A name may be a glob.
    "pkg.purge"(ctx, name: Option<String>, pkgs: Option<Vec<Value>>, version: Option<String>, kwargs: Keywords) {
        uninstall(ctx, named(name, pkgs)?, version, true, &options(ctx, kwargs)?)
    }

    /// Removes the packages that apt installed as dependencies and that nothing needs any more, or
    /// with `list_only=True` lists them.
    "pkg.autoremove"(ctx, #[serde(default)] list_only: bool, #[serde(default)] purge: bool) {
        let (packages, apt) = (packages(ctx)?, Apt::new(ctx));
        ensure!(packages.kind() == Kind::Apt, "only apt supports this");
        Ok(match list_only {
            true => Value::from(apt.unneeded()?),
            false => changes(packages.track_changes(|| apt.autoremove(purge))?)?.into(),
        })
    }

    /// Upgrades all packages, or those in `name` or `pkgs`. With `dist_upgrade=True` it may also add
    /// and remove some. It also takes `downloadonly`, and the options of the state `pkg.uptodate`.
    "pkg.upgrade"(
        ctx,
        refresh: Option<bool>,
        #[serde(default)] dist_upgrade: bool,
        name: Option<String>,
        pkgs: Option<Vec<String>>,
        fromrepo: Option<Release>,
        #[serde(default)] download_only: bool,
        #[serde(default)] allow_downgrades: bool,
        #[serde(default)] novendorchange: bool,
        #[serde(default)] security: bool,
        #[serde(default)] bugfix: bool,
        #[serde(default)] minimal: bool,
        obsoletes: Option<bool>,
        #[serde(default)] exclude: OneOrMany<Release>,
        kwargs: Keywords,
    ) {
        let mut options = Options { fromrepo, ..options(ctx, kwargs)? };
        options.downloadonly |= download_only;
        let upgrade =
            Upgrade { dist_upgrade, allow_downgrades, novendorchange, security, bugfix, minimal, obsoletes, exclude };
        let packages = packages(ctx)?;
        refresh_lists(&*packages, refresh.unwrap_or(true), &options)?;
        let names = pkgs.or(name.map(|it| it.split(',').map(str::to_owned).collect()));
        changes(match names {
            Some(names) => match &packages.upgrades_of(&names, &upgrade, &options)?[..] {
                [] => return Ok(Map::new()),
                steps => packages.install_all(steps, &options)?,
            },
            None => packages.track_changes(|| packages.upgrade(&upgrade, &options))?,
        })
    }

    /// Fetches the lists of packages. apt skips that if they are less than `cache_valid_time` seconds
    /// old. With `failhard=True`, any list that cannot be fetched is an error.
    "pkg.refresh_db"(ctx, #[serde(default)] cache_valid_time: u64, #[serde(default)] failhard: bool, kwargs: Keywords) {
        let fetched = packages(ctx)?.refresh(&Options { cache_valid_time, ..options(ctx, kwargs)? })?;
        ensure!(!(failhard && fetched.is_partial), "some lists were not fetched:\n{}", fetched.warnings);
        Ok(fetched.summary)
    }

    /// Holds packages at their versions, and returns a result for each.
    "pkg.hold"(ctx, name: Option<String>, pkgs: Option<Vec<PackageItem>>, sources: Option<Vec<PackageItem>>) {
        hold(ctx, PackageSpec::all(name.as_deref(), None, pkgs.as_deref(), sources.as_deref())?, true)
    }

    /// Releases held packages, and returns a result for each.
    "pkg.unhold"(ctx, name: Option<String>, pkgs: Option<Vec<PackageItem>>, sources: Option<Vec<PackageItem>>) {
        hold(ctx, PackageSpec::all(name.as_deref(), None, pkgs.as_deref(), sources.as_deref())?, false)
    }
}

/// Binds the keywords that many functions share. Any other fails by name.
fn options(ctx: &BlockingContext, Keywords(keywords): Keywords) -> Result<Options> {
    let given = keywords.into_iter().map(|(name, argument)| (name, argument.value));
    let given = given.filter(|(name, value)| name != "saltenv" || *value != "base");
    Ok(bind_named(ctx.call_ctx.function_name(), &given.collect())?)
}

fn refresh_lists(packages: &dyn PackageManager, is_wanted: bool, options: &Options) -> Result<()> {
    if is_wanted { packages.refresh(options).map(drop) } else { Ok(()) }
}

fn install(
    ctx: &BlockingContext,
    specs: Vec<PackageSpec>,
    options: &Options,
    refresh: bool,
) -> Result<Map> {
    let packages = packages(ctx)?;
    let inventory = packages.inventory()?;
    let mut specs = packages.canonical_specs(specs, &inventory, options)?;
    for spec in specs.iter_mut().filter(|spec| matches!(spec.version, VersionSpec::Any)) {
        spec.version = VersionSpec::Latest;
    }
    let system = (&*packages, &inventory);
    let fetch = |url: &str, file: &_| options.download(ctx, url, file);
    let refresh = || refresh_lists(&*packages, refresh, options);
    let plan = Plan::new(&mut specs, system, options, &fetch, refresh)?;
    plan.ensure_all_available()?;
    packages.check_holds(&plan.steps, &inventory, options)?;
    if plan.steps.is_empty() {
        return Ok(Map::new());
    }
    changes(packages.install_all(&plan.steps, options)?)
}

fn uninstall(
    ctx: &BlockingContext,
    members: Vec<Value>,
    version: Option<String>,
    purge: bool,
    options: &Options,
) -> Result<Map> {
    let packages = packages(ctx)?;
    let inventory = packages.inventory()?;
    let mut specs = Vec::new();
    for member in members {
        let members = match member.as_str().filter(|it| it.contains('*')) {
            Some(glob) => inventory.matching(glob).into_iter().map(Value::from).collect(),
            None => vec![member],
        };
        for member in members {
            specs.push(PackageItem::try_from(member)?.spec(version.as_deref())?);
        }
    }
    let specs = packages.canonical_specs(specs, &inventory, options)?;
    match &packages.removals(&specs, &inventory, purge)?[..] {
        [] => Ok(Map::new()),
        steps => changes(packages.uninstall(steps, purge, options)?),
    }
}

fn hold(ctx: &BlockingContext, specs: Vec<PackageSpec>, held: bool) -> Result<Map> {
    let packages = packages(ctx)?;
    let inventory = packages.inventory()?;
    let specs = packages.canonical_specs(specs, &inventory, &Options::default())?;
    let names = specs.iter().map(|spec| &*spec.name);
    let pending = Vec::from_iter(names.clone().filter(|name| inventory.is_held(name) != held));
    packages.hold(&pending, held)?;
    Ok(names
        .map(|name| (name, packages.hold_report(name, held, pending.contains(&name))))
        .collect())
}

fn changes(ActionResult { changes, result }: ActionResult) -> Result<Map> {
    match result {
        Err(error) if !changes.is_empty() => {
            Err(error.context(format!("it failed after these changes: {}", json!(changes))))
        }
        ended => ended.map(|()| changes),
    }
}

/// Returns the packages in `name`, which may be comma-separated, or in `pkgs`.
fn named(name: Option<String>, pkgs: Option<Vec<Value>>) -> Result<Vec<Value>> {
    let Some(name) = name else { return pkgs.context("one of `name` and `pkgs` is needed") };
    ensure!(pkgs.is_none(), "only one of `name` and `pkgs` can be given");
    Ok(name.split(',').map(Value::from).collect())
}
