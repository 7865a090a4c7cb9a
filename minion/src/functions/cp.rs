//! `cp.*`: files from the file server, or without a master from this host's own `file_roots`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_common::stored;
use brine_common::tree::{Content, Directory, Tree, TreePath};
use brine_wire::files::{FetchFile, FileHash, FileReply, ListFiles, PIECE_BYTES};
use serde::Deserialize;
use tempfile::NamedTempFile;

use super::reach::{Way, within};
use super::{Host, HostFunction, Return};

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<CacheFile>(),
    HostFunction::of::<GetFile>(),
    HostFunction::of::<ListMaster>(),
];

/// How long a master may take over one piece, with a whole fleet ahead in its queue.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);

/// How often a file that changes while it is sent is begun.
const ATTEMPTS: usize = 3;

#[derive(Deserialize)]
struct CacheFile {
    path: String,
    saltenv: Option<String>,
}

impl Function<Host, Return> for CacheFile {
    const NAME: &str = "cp.cache_file";
    const HELP: &str = "Brings a salt:// file into the minion's cache, unless it is there unchanged, and answers with its path.";

    async fn run(self, host: Host) -> Result<Return> {
        let cached = cache(&Url::parse(&self.path, self.saltenv)?, &host).await?;
        Ok(Return::ok(cached.to_string_lossy()))
    }
}

#[derive(Deserialize)]
struct GetFile {
    path: String,
    dest: PathBuf,
    saltenv: Option<String>,
    #[serde(default)]
    makedirs: bool,
}

impl Function<Host, Return> for GetFile {
    const NAME: &str = "cp.get_file";
    const HELP: &str = "Puts a salt:// file at `dest` in one step, and answers with that path.";

    async fn run(self, host: Host) -> Result<Return> {
        let Self { path, mut dest, saltenv, makedirs } = self;
        ensure!(dest.is_absolute(), "dest must be an absolute path");
        let cached = cache(&Url::parse(&path, saltenv)?, &host).await?;
        blocking(move || {
            if dest.is_dir() || dest.as_os_str().as_encoded_bytes().ends_with(b"/") {
                dest.extend(cached.file_name());
            }
            install(&cached, &dest, makedirs)
                .with_context(|| format!("cannot write {}", dest.display()))?;
            Ok(Return::ok(dest.to_string_lossy()))
        })
        .await
    }
}

#[derive(Deserialize)]
struct ListMaster {
    saltenv: Option<String>,
    #[serde(default)]
    prefix: String,
}

impl Function<Host, Return> for ListMaster {
    const NAME: &str = "cp.list_master";
    const HELP: &str = "Lists the files of an environment, or those that begin with `prefix`.";

    async fn run(self, host: Host) -> Result<Return> {
        let (environment, prefix) = (self.saltenv.unwrap_or_else(|| "base".into()), self.prefix);
        if host.has_local_files() {
            let all = blocking(move || own_tree(&environment, &host)?.list()).await?;
            let paths = all.iter().map(TreePath::as_str).filter(|path| path.starts_with(&prefix));
            return Ok(Return::ok(Vec::from_iter(paths)));
        }
        let request = ListFiles { environment, prefix, after: None };
        host.ask_a_master(move |way| list(way, request.clone())).await.map(Return::ok)
    }
}

#[derive(Clone)]
struct Url {
    environment: String,
    path: TreePath,
}

impl Url {
    fn parse(text: &str, saltenv: Option<String>) -> Result<Self> {
        let rest = text
            .strip_prefix("salt://")
            .with_context(|| format!("{text:?} does not begin with salt://"))?;
        let (path, named) = rest
            .rsplit_once("?saltenv=")
            .map_or((rest, None), |(path, it)| (path, Some(it.into())));
        let environment = named.or(saltenv).unwrap_or_else(|| "base".into());
        ensure!(!matches!(&*environment, "" | "." | ".."), "{environment:?} is no environment");
        Ok(Self { environment, path: TreePath::new(path)? })
    }

    fn absent(&self) -> anyhow::Error {
        anyhow::anyhow!(
            "there is no file salt://{} in the environment {}",
            self.path,
            self.environment
        )
    }
}

/// The path of a whole and current copy.
async fn cache(url: &Url, host: &Host) -> Result<PathBuf> {
    let folder = host.config.paths.data.join("files");
    let place = folder
        .join(url.environment.replace('%', "%25").replace('/', "%2F"))
        .join(url.path.as_str());
    let (url, host, cached) = (url.clone(), host.clone(), place.clone());
    let draft = if host.has_local_files() {
        blocking(move || {
            let content = own_tree(&url.environment, &host)?
                .content(&url.path)?
                .ok_or_else(|| url.absent())?;
            let mut draft = Draft::new(&host.config.paths.data)?;
            while draft.add(&content.piece(draft.len())?)? {}
            anyhow::Ok(Some(draft))
        })
        .await?
    } else {
        let have = blocking(move || Content::File(File::open(cached).ok()?).hash().ok()).await;
        let data = host.config.paths.data.clone();
        host.ask_a_master(move |way| download(way, url.clone(), have, data.clone())).await?
    };
    blocking(move || draft.map_or(Ok(()), |draft| draft.keep(&folder, &place)).map(|()| place))
        .await
}

/// `None` if the file has the hash `have`.
async fn download(
    way: Way,
    url: Url,
    have: Option<FileHash>,
    data: PathBuf,
) -> Result<Option<Draft>> {
    for _ in 0..ATTEMPTS {
        let (mut draft, mut promised) = (Draft::new(&data)?, None);
        let mut has_more = true;
        while has_more {
            let (environment, path) = (url.environment.clone(), url.path.to_string());
            let request = FetchFile { environment, path, offset: draft.len(), have };
            match within(PATIENCE, way.sender.call(request)).await? {
                FileReply::Absent => return Err(url.absent()),
                FileReply::Unchanged => return Ok(None),
                FileReply::Piece(hash, piece) => {
                    promised = promised.or(hash);
                    (has_more, draft) =
                        blocking(move || draft.add(&piece).map(|more| (more, draft))).await?;
                }
            }
        }
        if promised == Some(FileHash(draft.hasher.finalize().into())) {
            return Ok(Some(draft));
        }
    }
    bail!("salt://{} keeps changing while it is sent", url.path)
}

async fn list(way: Way, request: ListFiles) -> Result<Vec<String>> {
    let mut all = Vec::new();
    loop {
        let next = ListFiles { after: all.last().cloned(), ..request.clone() };
        match within(PATIENCE, way.sender.call(next)).await? {
            none if none.is_empty() => return Ok(all),
            some => all.extend(some),
        }
    }
}

fn own_tree(environment: &str, host: &Host) -> Result<Directory> {
    host.config
        .file_roots
        .open(environment)?
        .with_context(|| format!("file_roots has no environment {environment:?}"))
}

/// A file on its way into the cache.
struct Draft {
    file: NamedTempFile,
    hasher: Box<blake3::Hasher>,
}

impl Draft {
    fn new(data: &Path) -> Result<Self> {
        let folder = data.join("files");
        stored::private_dir(data).and_then(|()| stored::private_dir(&folder))?;
        let file = NamedTempFile::new_in(&folder)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        Ok(Self { file, hasher: Box::default() })
    }

    fn len(&self) -> u64 {
        self.hasher.count()
    }

    /// Returns whether more follows.
    fn add(&mut self, piece: &[u8]) -> Result<bool> {
        self.file.write_all(piece).context("cannot write to the cache of files")?;
        self.hasher.update(piece);
        Ok(piece.len() == PIECE_BYTES)
    }

    /// It needs no sync, since a cached file is hashed before each use. What was a file may have
    /// become a folder, or the reverse.
    fn keep(self, folder: &Path, place: &Path) -> Result<()> {
        for stale in place.ancestors().skip(1).filter(|it| it.starts_with(folder) && it.is_file()) {
            fs::remove_file(stale)?;
        }
        if place.is_dir() {
            fs::remove_dir_all(place)?;
        }
        fs::create_dir_all(place.parent().unwrap_or(folder))?;
        self.file
            .persist(place)
            .map(drop)
            .with_context(|| format!("cannot write {}", place.display()))
    }
}

/// A file that is there already keeps its owner and mode, and a link to it stays a link.
fn install(cached: &Path, dest: &Path, makedirs: bool) -> Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

    let dest = dest.canonicalize().unwrap_or_else(|_| dest.to_owned());
    let (folder, old) = (dest.parent().context("it is no file's path")?, dest.metadata().ok());
    ensure!(old.as_ref().is_none_or(fs::Metadata::is_file), "it is not a regular file");
    ensure!(makedirs || folder.is_dir(), "its folder does not exist; pass makedirs=True");
    fs::create_dir_all(folder)?;
    let mode = fs::Permissions::from_mode(if old.is_some() { 0o600 } else { 0o666 });
    let mut draft = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
    std::io::copy(&mut File::open(cached)?, draft.as_file_mut())?;
    if let Some(old) = old {
        fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
        draft.as_file().set_permissions(old.permissions())?;
    }
    draft.as_file().sync_all()?;
    draft.persist(&dest)?;
    Ok(stored::sync_dir(folder)?)
}
