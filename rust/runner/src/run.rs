//! One call of a program. Launches are queued, and run together when their results are needed.

use std::mem::{MaybeUninit, replace};

use smallvec::SmallVec;

use crate::arena::{self, Arena};
use crate::host::object;
use crate::program::Stretch;
use crate::{Expression, Frame, Host, Numbers, Program, Queue, Register, Step, Value};

/// The host sees no signal while a queue runs.
const MOST_LAUNCHES: usize = 256;
const STACK_BYTES: usize = 1 << 15;

/// A small arena lies on the stack, where it takes no time to allocate.
#[repr(align(64))]
struct Stack(#[expect(dead_code)] [u8; STACK_BYTES]);

type HostStep<H> = Step<<H as Host>::Kernel, <H as Host>::Call>;
type HostStretch<H> = Stretch<<H as Host>::Kernel, <H as Host>::Call>;

impl<K, C> Program<K, C> {
    /// Runs the steps on a frame that holds the inputs, and leaves the results there.
    ///
    /// # Safety
    /// The frame has a place for every register, and the steps give each kernel the arguments that
    /// it was compiled for.
    pub unsafe fn run<H: Host<Kernel = K, Call = C>>(
        &self,
        host: &H,
        frame: &mut Frame<H>,
    ) -> Result<(), H::Error> {
        let mut run = Run {
            host,
            frame,
            slack: self.slack,
            queue: Queue::default(),
            queued: SmallVec::new(),
            released: SmallVec::new(),
            early_bytes: 0,
        };
        self.stretches.iter().try_for_each(|each| run.stretch(each))
    }
}

struct Run<'a, H: Host> {
    host: &'a H,
    frame: &'a mut Frame<H>,
    slack: i64,
    queue: Queue<'a>,
    queued: SmallVec<[&'a H::Kernel; 8]>,
    /// Dead tensors that a queued launch may yet use.
    released: SmallVec<[Value<H::Object>; 8]>,
    /// Allocated since the first of those died, and so added to the peak.
    early_bytes: i64,
}

impl<'a, H: Host> Run<'a, H> {
    fn stretch(&mut self, stretch: &'a HostStretch<H>) -> Result<(), H::Error> {
        if let Some(step) = &stretch.opening {
            self.step(step)?;
        }
        for (register, value) in &stretch.lets {
            self.define(*register, value)?;
        }
        if stretch.private.is_empty() {
            stretch.steps.iter().try_for_each(|step| self.step(step))?;
            return self.flush();
        }
        if let Some(arena) = stretch.fixed_arena.as_ref().and_then(|cell| cell.get()) {
            return self.with_arena(stretch, arena);
        }
        let arena = self.plan(stretch)?;
        match &stretch.fixed_arena {
            Some(cell) => self.with_arena(stretch, cell.get_or_init(|| arena)),
            None => self.with_arena(stretch, &arena),
        }
    }

    fn plan(&self, stretch: &HostStretch<H>) -> Result<Arena, H::Error> {
        let mut buffers = SmallVec::<[_; 16]>::new();
        for buffer in &stretch.private {
            let bytes = stretch.bytes_of(buffer).integer(self.host, self.frame)?;
            buffers.push((bytes, buffer.life.clone()));
        }
        Ok(arena::plan(buffers.into_iter(), self.slack))
    }

    #[inline(never)]
    fn with_arena(&mut self, stretch: &'a HostStretch<H>, arena: &Arena) -> Result<(), H::Error> {
        let mut stack = MaybeUninit::<Stack>::uninit();
        let is_large = arena.bytes > STACK_BYTES as i64;
        let tensor = is_large
            .then(|| self.host.scratch(arena.bytes))
            .transpose()?;
        let base = match &tensor {
            Some(tensor) => self.host.address(tensor)?,
            None => stack.as_mut_ptr() as i64,
        };
        let mut private = stretch.private.iter().zip(&arena.offsets).peekable();
        for (at, step) in stretch.steps.iter().enumerate() {
            match (step, private.next_if(|(buffer, _)| buffer.life.start == at)) {
                (Step::Allocate { buffer, .. }, Some((_, Some(offset)))) => {
                    self.frame[*buffer] = Value::Placed(base + offset);
                }
                _ => self.step(step)?,
            }
        }
        self.flush()
    }

    fn step(&mut self, step: &'a HostStep<H>) -> Result<(), H::Error> {
        let host = self.host;
        match step {
            Step::Launch { mark, .. } | Step::Call { mark, .. } if host.is_watching() => {
                let mut alone = || self.take(step).and_then(|()| self.flush());
                match mark {
                    Some(mark) => host.watch(*mark, alone),
                    None => alone(),
                }
            }
            _ => self.take(step),
        }
    }

    fn take(&mut self, step: &'a HostStep<H>) -> Result<(), H::Error> {
        let host = self.host;
        match step {
            Step::Let(register, value) => self.define(*register, value)?,
            Step::Allocate { bytes, make, .. } => {
                if let Some(bytes) = bytes.as_ref().filter(|_| !self.released.is_empty()) {
                    let bytes = bytes.integer(host, self.frame)?;
                    self.early_bytes = self.early_bytes.saturating_add(bytes);
                    if self.early_bytes > self.slack {
                        self.flush()?;
                    }
                }
                host.call(make, self.frame)?;
            }
            Step::Reuse {
                buffer,
                old,
                restride,
            } => {
                self.frame[*buffer] = replace(&mut self.frame[*old], Value::Unset);
                if let (Some(call), Value::Object(_)) = (restride, &self.frame[*buffer]) {
                    host.call(call, self.frame)?;
                }
            }
            Step::Launch {
                kernel,
                tensors,
                numbers,
                ..
            } => self.launch(kernel, tensors, numbers)?,
            Step::Call { call, .. } => host.call(call, self.frame)?,
            Step::Release(registers) => {
                for register in registers {
                    let dead = replace(&mut self.frame[*register], Value::Unset);
                    if matches!(dead, Value::Object(_)) && !self.queued.is_empty() {
                        self.released.push(dead);
                    }
                }
            }
        }
        Ok(())
    }

    fn define(&mut self, register: Register, value: &Expression) -> Result<(), H::Error> {
        self.frame[register] = match value {
            Expression::Variable(other) => self.frame[*other].clone(),
            _ => Value::Integer(value.integer(self.host, self.frame)?),
        };
        Ok(())
    }

    fn launch(
        &mut self,
        kernel: &'a H::Kernel,
        tensors: &[Register],
        numbers: &Numbers,
    ) -> Result<(), H::Error> {
        let (host, code) = (self.host, kernel.as_ref());
        let words = self.queue.give(tensors.len(), &numbers.words);
        for (word, &tensor) in words.iter_mut().zip(tensors) {
            *word = match self.frame[tensor] {
                Value::Placed(address) => address,
                _ => host.address(object(host, self.frame, tensor)?)?,
            };
        }
        for (at, number) in &numbers.computed {
            words[tensors.len() + at] = match *at < code.arity.1 {
                true => number.integer(host, self.frame)?,
                false => number.float(host, self.frame)?.to_bits() as i64,
            };
        }
        // SAFETY: the promise made to `Program::run`. The frame, `released` and the arena's owner
        // keep the memory until the next flush.
        unsafe { self.queue.launch(code) };
        self.queued.push(kernel);
        if self.queued.len() >= MOST_LAUNCHES {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), H::Error> {
        if self.queued.is_empty() {
            return Ok(());
        }
        let queue = &mut self.queue;
        let failure = match queue.is_short() {
            true => queue.run(),
            false => self.host.wait_for(|| queue.run())?,
        };
        if let Some((at, check)) = failure {
            return Err(self.host.failed_check(self.queued[at], check));
        }
        self.queued.clear();
        self.released.clear();
        self.early_bytes = 0;
        Ok(())
    }
}
