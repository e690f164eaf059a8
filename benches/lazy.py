"""The lazy front end beside eager, `torch.compile` and torch's own lazy TorchScript backend.

    python benches/lazy.py record            # the time to record an op of a repeated step
    python benches/lazy.py first CONTENDER   # the first result of a 32-layer Llama
    python benches/lazy.py step CONTENDER    # a training step of BERT
    python benches/lazy.py follow MODEL      # exits with 1 unless training follows eager's loss

Each measurement wants a process of its own. The disk cache is not used.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
import transformers

from firesteel import lazy

CONTENDERS = ("lazy", "eager", "compile", "torchscript")
LARGEST_GAP = 0.01


def contender(name):
    """What moves a model, what moves a tensor, and what ends a step."""
    if name == "lazy":
        return lazy.to_lazy, lazy.to_lazy, lazy.sync
    if name == "torchscript":
        from torch._lazy import mark_step, ts_backend

        ts_backend.init()
        return lambda model: model.to("lazy"), lambda x: x.to("lazy"), mark_step
    if name == "compile":
        return compiled, lambda x: x, lambda: None
    return lambda model: model, lambda x: x, lambda: None


def compiled(model):
    return torch.compile(model, backend="firesteel")


def llama(depth):
    sizes = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 688}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_hidden_layers=depth)
    return transformers.LlamaForCausalLM(config), torch.randint(1024, (1, 128))


def record(args):
    model, tokens = llama(8)
    model, tokens = lazy.to_lazy(model), lazy.to_lazy(tokens)

    def step():
        model(input_ids=tokens, use_cache=False).logits.sum().backward()
        model.zero_grad()

    def forward():
        with torch.no_grad():
            model(input_ids=tokens, use_cache=False)

    def ops_alone():
        x = weight = model.model.layers[0].self_attn.q_proj.weight.detach()
        for _ in range(200):
            x = (x @ weight.t() * 0.5 + x).view(4, -1).softmax(-1).view_as(x).add_(1)

    for work in (ops_alone, forward, step):
        costs = []
        for _ in range(args.steps):
            lazy.metrics(reset=True)
            start = args.clock()
            work()
            costs.append((args.clock() - start) / lazy.metrics().recorded.total())
            lazy.sync()  # With no result held, this runs nothing.
        print(f"{work.__name__}: {statistics.median(costs[1:]) * 1e6:.1f} µs an op")


def first(args):
    model, tokens = llama(32)
    move_model, move, finish = contender(args.contender)
    start = args.clock()
    with torch.no_grad():
        logits = move_model(model.eval())(input_ids=move(tokens), use_cache=False).logits
        finish()
        logits.cpu().numpy()
    print(f"{args.contender}: first result after {args.clock() - start:.2f} s")


def train(name, model, batches, loss_of, clock):
    """Each step's loss and time, and how many traces had been compiled by its end."""
    move_model, move, finish = contender(name)
    model = move_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    torch.manual_seed(0)
    found = []
    for batch in batches:
        start = clock()
        loss = loss_of(model, *map(move, batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        finish()
        found.append((loss.item(), clock() - start, lazy.metrics().compiles))
    return zip(*found)


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def image_loss(model, images, labels):
    return torch.nn.functional.cross_entropy(model(images), labels)


def step(args):
    model = transformers.BertForMaskedLM.from_pretrained("google-bert/bert-base-uncased")
    batches = [(torch.randint(30000, (1, 128)),) for _ in range(args.steps)]
    _, seconds, _ = train(args.contender, model.train(), batches, language_loss, args.clock)
    print(f"{args.contender}: {statistics.median(seconds[3:]):.3f} s a step, after the third")
    print("first steps:", ", ".join(f"{each:.1f} s" for each in seconds[:3]))


def follow(args):
    steps = range(args.steps)
    if args.model == "distilgpt2":
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        batches, loss_of = [(torch.randint(50000, (1, 8)),) for _ in steps], language_loss
    else:
        import timm

        model, loss_of = timm.create_model("resnet18.a1_in1k", pretrained=True), image_loss
        batches = [(torch.randn(4, 3, 64, 64), torch.randint(1000, (4,))) for _ in steps]
    want, _, _ = train("eager", copy.deepcopy(model.train()), batches, loss_of, args.clock)
    got, _, compiles = train("lazy", model, batches, loss_of, args.clock)
    gap = max(abs(ours - theirs) for ours, theirs in zip(got, want))
    print(f"largest difference in loss: {gap:.1e}; compiles by each step's end: {compiles}")
    print(f"run eagerly: {lazy.metrics().fallback_reasons}")
    return int(not gap < LARGEST_GAP or compiles[-1] != compiles[2])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=8, choices=range(4, 1001), metavar="4..1000")
    clock = {"action": "store_const", "const": time.process_time, "default": time.perf_counter}
    parser.add_argument("--cpu-time", dest="clock", help="for a busy machine", **clock)
    commands = parser.add_subparsers(required=True)
    parsers = {f: commands.add_parser(f.__name__) for f in (record, first, step, follow)}
    for function, command in parsers.items():
        command.set_defaults(function=function)
    parsers[first].add_argument("contender", choices=CONTENDERS)
    parsers[step].add_argument("contender", choices=CONTENDERS)
    parsers[follow].add_argument("model", choices=("distilgpt2", "resnet18"))
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.compiler.config.patch(force_disable_caches=True):
        return args.function(args)


if __name__ == "__main__":
    sys.exit(main())
