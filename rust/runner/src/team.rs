//! Runs kernels one after another on one team of the OpenMP threads that torch already has.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use smallvec::SmallVec;

use crate::Kernel;

type Worker = unsafe extern "C" fn(*mut c_void);
type Parallel = unsafe extern "C" fn(Worker, *mut c_void, threads: c_uint, flags: c_uint);
type Count = unsafe extern "C" fn() -> c_int;
type Barrier = unsafe extern "C" fn();

/// As many as malloc hands out by its quickest way.
const FIRST_WORDS: usize = 128;

/// A forked child has OpenMP's record of its parent's threads, and would wait for them forever.
static FORKED: AtomicBool = AtomicBool::new(false);

/// Makes every kernel run on its caller's thread from now on. Call it in a forked child.
pub fn note_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

#[derive(Clone, Copy)]
pub struct Pool {
    parallel: Parallel,
    thread_number: Count,
    team_size: Count,
    wanted_threads: Count,
    barrier: Barrier,
}

impl Pool {
    /// # Safety
    /// These are the addresses of functions with the types of the fields, in their order.
    pub unsafe fn new([parallel, number, team, wanted, barrier]: [usize; 5]) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                parallel: transmute::<usize, Parallel>(parallel),
                thread_number: transmute::<usize, Count>(number),
                team_size: transmute::<usize, Count>(team),
                wanted_threads: transmute::<usize, Count>(wanted),
                barrier: transmute::<usize, Barrier>(barrier),
            }
        }
    }
}

struct Launch<'a> {
    kernel: &'a Kernel,
    words: Range<usize>,
    parts: u32,
}

/// Launches that are yet to run.
#[derive(Default)]
pub struct Queue<'a> {
    launches: SmallVec<[Launch<'a>; 8]>,
    words: Vec<i64>,
}

impl<'a> Queue<'a> {
    /// Adds arguments of the next launch, and lends them to be filled in.
    #[inline]
    pub fn give(&mut self, tensors: usize, numbers: &[i64]) -> &mut [i64] {
        let start = self.words.len();
        if start == 0 {
            self.words.reserve(FIRST_WORDS);
        }
        self.words.resize(start + tensors, 0);
        self.words.extend_from_slice(numbers);
        &mut self.words[start..]
    }

    /// # Safety
    /// What was given since the last launch are the arguments that the kernel was compiled for, and
    /// their memory lives until the queue has run.
    #[inline]
    pub unsafe fn launch(&mut self, kernel: &'a Kernel) {
        let words = self.launches.last().map_or(0, |last| last.words.end)..self.words.len();
        // SAFETY: the caller's promise.
        let ask = || unsafe { (kernel.entry)(self.words[words.clone()].as_ptr(), 0, 0) };
        let parts = kernel.parts.unwrap_or_else(ask);
        self.launches.push(Launch {
            kernel,
            words,
            parts,
        });
    }

    /// Whether it takes too little time for the host to do anything else meanwhile.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.launches.iter().all(|launch| launch.parts == 0)
    }

    /// Runs and forgets the launches. Stops at one that fails, and returns its place and its check.
    pub fn run(&mut self) -> Option<(usize, u32)> {
        let shared = self.launches.iter().find(|launch| launch.parts > 1);
        let pool = shared.and_then(|launch| launch.kernel.pool);
        let job = Job {
            launches: &self.launches,
            words: &self.words,
            // SAFETY: the promise made to `Pool::new`.
            pool: pool.filter(|pool| unsafe {
                !FORKED.load(Ordering::Relaxed) && (pool.wanted_threads)() > 1
            }),
            first_failure: AtomicU64::new(u64::MAX),
        };
        match job.pool {
            // Always the whole team: a smaller one makes libgomp end threads and start them again.
            // SAFETY: the job lives until every thread has returned.
            Some(pool) => unsafe {
                (pool.parallel)(work, (&raw const job).cast_mut().cast(), 0, 0)
            },
            None => job.take_share(0, 1),
        }
        let failure = job.first_failure.into_inner();
        self.launches.clear();
        self.words.clear();
        (failure != u64::MAX).then_some(((failure >> 32) as usize, failure as u32))
    }
}

struct Job<'a> {
    launches: &'a [Launch<'a>],
    words: &'a [i64],
    pool: Option<Pool>,
    /// A launch's place above its check's number, so that the first of each is the least.
    first_failure: AtomicU64,
}

impl Job<'_> {
    /// After a failure it still goes to each barrier, where another thread may be waiting.
    fn take_share(&self, thread: i64, team: i64) {
        let launches = self.launches;
        for (at, launch) in launches.iter().enumerate() {
            let (place, parts) = ((at as u64) << 32, i64::from(launch.parts).clamp(1, team));
            if thread < parts && self.first_failure.load(Ordering::Relaxed) > place {
                let words = &self.words[launch.words.clone()];
                // SAFETY: the promise made to `Queue::launch`.
                let check = unsafe { (launch.kernel.entry)(words.as_ptr(), thread, parts) };
                if check != 0 {
                    self.first_failure
                        .fetch_min(place | u64::from(check), Ordering::Relaxed);
                }
            }
            if let (Some(pool), Some(next)) = (&self.pool, launches.get(at + 1))
                && launch.parts.max(next.parts) > 1
            {
                // SAFETY: every thread of the team comes here as often.
                unsafe { (pool.barrier)() }
            }
        }
    }
}

unsafe extern "C" fn work(job: *mut c_void) {
    // SAFETY: `Queue::run` passes its job.
    unsafe {
        let job = &*job.cast::<Job>();
        if let Some(pool) = &job.pool {
            // Inside another parallel region the team has one thread, whatever was wanted.
            job.take_share((pool.thread_number)().into(), (pool.team_size)().into());
        }
    }
}
