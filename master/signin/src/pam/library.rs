//! Calls Linux-PAM, which is loaded at run time so that Brine builds and runs without it.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nix::libc::{calloc, strdup};

use super::Question;

const SUCCESS: c_int = 0;
const BUF_ERR: c_int = 5;
/// The results which mean that the service or a module is broken.
const FAULTS: [c_int; 7] = [1, 2, 3, 4, BUF_ERR, 26, 28];

const ITEM_USER: c_int = 2;
const ITEM_RHOST: c_int = 4;
const ITEM_FAIL_DELAY: c_int = 10;

const PROMPT_ECHO_OFF: c_int = 1;
const PROMPT_ECHO_ON: c_int = 2;

/// Without this flag, `nullok` lets any password into an account that has none.
const DISALLOW_NULL_AUTHTOK: c_int = 1;

type Handle = *mut c_void;
type Start =
    unsafe extern "C" fn(*const c_char, *const c_char, &Conversation, &mut Handle) -> c_int;
type Step = unsafe extern "C" fn(Handle, c_int) -> c_int;
type SetItem = unsafe extern "C" fn(Handle, c_int, *const c_void) -> c_int;
type GetItem = unsafe extern "C" fn(Handle, c_int, &mut *const c_char) -> c_int;
type Describe = unsafe extern "C" fn(Handle, c_int) -> *const c_char;

#[repr(C)]
struct Message {
    style: c_int,
    text: *const c_char,
}

#[repr(C)]
struct Response {
    text: *mut c_char,
    code: c_int,
}

#[repr(C)]
struct Conversation<'a> {
    respond:
        unsafe extern "C" fn(c_int, *const &Message, &mut *mut Response, &Credentials) -> c_int,
    credentials: &'a Credentials,
}

struct Credentials {
    user: CString,
    password: CString,
}

/// Checks the password and then the account. Returns the user's name, which a module may have
/// changed, or why they were refused.
pub(super) fn authenticate(question: &Question) -> Result<Result<String, String>> {
    let text = |text: &str| CString::new(text).ok().context("the text has a NUL");
    let (service, address) = (text(&question.service)?, text(&question.address)?);
    let credentials =
        Credentials { user: text(&question.user)?, password: text(&question.password)? };
    let conversation = Conversation { respond, credentials: &credentials };

    // SAFETY: the types are those of <security/pam_appl.h>. The library is never unloaded, every
    // argument outlives `pam_end`, and the strings that PAM returns are copied before it.
    unsafe {
        let library = Library::open(Some("libpam.so.0"), RTLD_NOW | RTLD_GLOBAL);
        std::mem::forget(library.context("cannot load libpam.so.0")?);
        // Symbols are looked up as in a program that is linked with the library.
        let program = Library::this();
        let start = *program.get::<Start>("pam_start")?;
        let set_item = *program.get::<SetItem>("pam_set_item")?;
        let get_item = *program.get::<GetItem>("pam_get_item")?;
        let check_password = *program.get::<Step>("pam_authenticate")?;
        let check_account = *program.get::<Step>("pam_acct_mgmt")?;
        let describe = *program.get::<Describe>("pam_strerror")?;
        let end = *program.get::<Step>("pam_end")?;
        let copy = |text: *const c_char| {
            (!text.is_null())
                .then(|| CStr::from_ptr(text).to_str().ok().map(String::from))
                .flatten()
        };

        let mut handle = ptr::null_mut();
        let status = start(service.as_ptr(), credentials.user.as_ptr(), &conversation, &mut handle);
        ensure!(status == SUCCESS, "pam_start failed with the code {status}");
        let status = set_item(handle, ITEM_RHOST, address.as_ptr().cast());
        ensure!(status == SUCCESS, "pam_set_item failed with the code {status}");
        set_item(handle, ITEM_FAIL_DELAY, skip_delay as *const c_void);

        let mut status = check_password(handle, DISALLOW_NULL_AUTHTOK);
        let is_broken = FAULTS.contains(&status);
        if status == SUCCESS {
            status = check_account(handle, DISALLOW_NULL_AUTHTOK);
        }
        let mut user = ptr::null();
        get_item(handle, ITEM_USER, &mut user);
        let (user, why) = (copy(user), copy(describe(handle, status)).unwrap_or_default());
        end(handle, status);
        match status {
            SUCCESS => Ok(Ok(user.context("PAM names no user")?)),
            _ if is_broken => bail!(why),
            _ => Ok(Err(why)),
        }
    }
}

/// The master delays failures itself, without holding a process.
extern "C" fn skip_delay(_status: c_int, _microseconds: c_uint, _credentials: *mut c_void) {}

/// Answers a hidden prompt with the password, and a visible one with the name.
unsafe extern "C" fn respond(
    count: c_int,
    messages: *const &Message,
    responses: &mut *mut Response,
    credentials: &Credentials,
) -> c_int {
    let count = usize::try_from(count).unwrap_or(0);
    // SAFETY: PAM passes `count` messages, and frees the responses and their texts with `free`.
    unsafe {
        *responses = calloc(count, size_of::<Response>()).cast();
        if responses.is_null() {
            return BUF_ERR;
        }
        for at in 0..count {
            let text = match messages.add(at).read().style {
                PROMPT_ECHO_OFF => &credentials.password,
                PROMPT_ECHO_ON => &credentials.user,
                _ => continue,
            };
            responses.add(at).write(Response { text: strdup(text.as_ptr()), code: 0 });
        }
    }
    SUCCESS
}
