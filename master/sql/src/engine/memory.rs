//! Limits the memory of each query.
//!
//! SQLite's own limit is one for the whole process, so one query could make another fail. A query
//! runs on one thread, so this wraps SQLite's allocator and counts by thread.

// SQLite's allocator can be replaced only through its C interface.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use anyhow::anyhow;
use rusqlite::ffi;

use crate::error::Result;

const UNLIMITED: i64 = i64::MAX / 2;

/// After a query that used more than this, free memory is returned to the system.
const TRIM_BYTES: i64 = 8 << 20;

thread_local! {
    static BYTES_LEFT: Cell<i64> = const { Cell::new(UNLIMITED) };
    /// The lowest that `BYTES_LEFT` has been under the current allowance.
    static LEAST_LEFT: Cell<i64> = const { Cell::new(UNLIMITED) };
}

/// SQLite's default allocator, once it is wrapped.
static DEFAULT: OnceLock<Option<Allocator>> = OnceLock::new();

struct Allocator {
    allocate: unsafe extern "C" fn(c_int) -> *mut c_void,
    reallocate: unsafe extern "C" fn(*mut c_void, c_int) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c_void),
    size: unsafe extern "C" fn(*mut c_void) -> c_int,
}

/// Limits what this thread allocates, until it is dropped.
pub(super) struct Allowance {
    bytes: i64,
    previous: i64,
}

impl Allowance {
    pub(super) fn new(bytes: u64) -> Self {
        let bytes = bytes.min(UNLIMITED as u64) as i64;
        LEAST_LEFT.set(bytes);
        Self { bytes, previous: BYTES_LEFT.replace(bytes) }
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        BYTES_LEFT.set(self.previous);
        if self.bytes - LEAST_LEFT.get() > TRIM_BYTES {
            #[cfg(target_env = "gnu")]
            malloc_trim(0);
        }
    }
}

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    /// glibc otherwise keeps most of what a large sort has freed.
    safe fn malloc_trim(padding: usize) -> c_int;
}

/// Counts bytes against this thread's allowance, unless they do not fit.
pub(super) fn reserve(bytes: i64) -> bool {
    let fits = bytes <= BYTES_LEFT.get().max(0);
    if fits {
        BYTES_LEFT.set(BYTES_LEFT.get() - bytes);
        LEAST_LEFT.set(LEAST_LEFT.get().min(BYTES_LEFT.get()));
    }
    fits
}

/// Must precede any other use of SQLite.
pub(crate) fn install() -> Result<()> {
    match DEFAULT.get_or_init(wrap_default) {
        Some(_) => Ok(()),
        None => Err(anyhow!("cannot limit SQLite's memory, because it is already in use").into()),
    }
}

fn wrap_default() -> Option<Allocator> {
    // SAFETY: No other thread uses SQLite before `install` returns. All zeros are valid methods.
    // Each option gets the argument that it documents, and SQLite copies the methods.
    unsafe {
        let mut methods: ffi::sqlite3_mem_methods = std::mem::zeroed();
        ffi::sqlite3_config(ffi::SQLITE_CONFIG_GETMALLOC, &raw mut methods);
        let default = Allocator {
            allocate: methods.xMalloc.replace(allocate)?,
            reallocate: methods.xRealloc.replace(reallocate)?,
            free: methods.xFree.replace(free)?,
            size: methods.xSize?,
        };
        // The statistics need a lock that all queries would share.
        ffi::sqlite3_config(ffi::SQLITE_CONFIG_MEMSTATUS, 0 as c_int);
        let status = ffi::sqlite3_config(ffi::SQLITE_CONFIG_MALLOC, &raw const methods);
        (status == ffi::SQLITE_OK).then_some(default)
    }
}

fn default() -> &'static Allocator {
    DEFAULT.get().and_then(Option::as_ref).expect("SQLite is used only after `install`")
}

/// Runs `allocate` if `growth` more bytes fit.
fn counted(growth: c_int, allocate: impl FnOnce() -> *mut c_void) -> *mut c_void {
    if !reserve(growth.into()) {
        return null_mut();
    }
    let block = allocate();
    if block.is_null() {
        BYTES_LEFT.set(BYTES_LEFT.get() + i64::from(growth));
    }
    block
}

/// SQLite has rounded `bytes` to what `size` will report.
unsafe extern "C" fn allocate(bytes: c_int) -> *mut c_void {
    // SAFETY: SQLite's argument goes unchanged to its own allocator.
    counted(bytes, || unsafe { (default().allocate)(bytes) })
}

unsafe extern "C" fn reallocate(block: *mut c_void, bytes: c_int) -> *mut c_void {
    // SAFETY: SQLite passes a live block, which came from the default allocator.
    unsafe { counted(bytes - (default().size)(block), || (default().reallocate)(block, bytes)) }
}

unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: SQLite passes a live block, which came from the default allocator.
    unsafe {
        reserve(-i64::from((default().size)(block)));
        (default().free)(block);
    }
}
