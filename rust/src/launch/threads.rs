//! Runs a kernel's shares on the OpenMP threads that torch already has.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU32, Ordering};

/// Runs share `part` of `parts`. Returns 0, or the number of its first failed check.
pub type Entry = unsafe extern "C" fn(arguments: *const i64, part: i64, parts: i64) -> u32;

type Worker = unsafe extern "C" fn(*mut c_void);
pub type Parallel = unsafe extern "C" fn(Worker, *mut c_void, threads: c_uint, flags: c_uint);
pub type Query = unsafe extern "C" fn() -> c_int;

#[derive(Clone, Copy)]
pub struct Pool {
    pub parallel: Parallel,
    pub thread_number: Query,
    pub team_size: Query,
    pub wanted_threads: Query,
}

struct Job<'a> {
    pool: &'a Pool,
    entry: Entry,
    arguments: &'a [i64],
    most_parts: i64,
    /// One less than the result, so that success is the largest and the first check wins.
    first_failure: AtomicU32,
}

unsafe extern "C" fn work(job: *mut c_void) {
    // SAFETY: `run` keeps the job alive until every thread has returned, and vouches for the rest.
    unsafe {
        let job = &*job.cast::<Job>();
        // Inside another parallel region the team has one thread, whatever was wanted.
        let parts = job.most_parts.min((job.pool.team_size)().into());
        let part = i64::from((job.pool.thread_number)());
        if part < parts {
            let status = (job.entry)(job.arguments.as_ptr(), part, parts);
            if status != 0 {
                job.first_failure.fetch_min(status - 1, Ordering::Relaxed);
            }
        }
    }
}

/// Runs the whole kernel in at most `most_parts` shares.
///
/// # Safety
/// `arguments` are those that `entry` was compiled for, and `pool` holds OpenMP's functions.
pub unsafe fn run(pool: Option<&Pool>, entry: Entry, arguments: &[i64], most_parts: u32) -> u32 {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(pool) = pool.filter(|pool| most_parts > 1 && (pool.wanted_threads)() > 1) else {
            return entry(arguments.as_ptr(), 0, 1);
        };
        let job = Job {
            pool,
            entry,
            arguments,
            most_parts: most_parts.into(),
            first_failure: AtomicU32::new(u32::MAX),
        };
        // Always the whole team: a smaller one makes libgomp end threads and start them again.
        (pool.parallel)(work, (&raw const job).cast_mut().cast(), 0, 0);
        job.first_failure.into_inner().wrapping_add(1)
    }
}
