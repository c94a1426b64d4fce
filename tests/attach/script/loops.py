"""Correct training loops of many shapes. Each follows `script_checks.PRELUDE`."""

WITH_LOADER = {
    "functions, tqdm, argparse and validation": """
        import argparse
        from tqdm import tqdm
        def train(model, epoch):
            model.train()
            bar = tqdm(enumerate(loader), total=len(loader))
            for i, (x, y) in bar:
                x: torch.Tensor = x.view(x.size(0), -1)
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        @torch.no_grad()
        def evaluate():
            model.eval()
            return sum((model(x).argmax(1) == y).sum() for x, y in val_loader)
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--epochs", type=int, default=9)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
            for epoch in range(parser.parse_args().epochs):
                train(model, epoch)
                evaluate()
                scheduler.step()
            return 0
        if __name__ == "__main__":
            sys.exit(main())
    """,
    "a method with private names, a counter and workers": """
        class Trainer:
            def __init__(self):
                self.__model, self.steps = model, 0
                self.data = self.cycle(DataLoader(loader.dataset, 16, shuffle=True, num_workers=1))
            def cycle(self, data):
                while True:
                    yield from data
            def fit(self):
                while self.steps < 5000:
                    x, y = next(self.data)
                    self.steps += 1
                    logits = self.__model(x)
                    loss = F.cross_entropy(logits, y) + min(self.steps / 100, 1) * 1e-2 * logits.pow(2).mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
        Trainer().fit()
    """,
    "accumulation, a scaler, continue and a rate set by hand": """
        scaler, step = torch.amp.GradScaler("cpu"), 0
        for epoch in range(50):
            for i, (x, y) in enumerate(loader):
                if len(x) < 16:
                    continue
                for group in optimizer.param_groups:
                    group["lr"] = 0.01 * min(1, step / 10000)
                with torch.autocast("cpu", torch.bfloat16):
                    loss = F.cross_entropy(model(x).view(16, 3), y) / 4
                scaler.scale(loss).backward()
                if (i + 1) % 4 == 0:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    step += 1
    """,
    "a closure over the loop's variables, in a generator": """
        def steps():
            def closure():
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                return loss
            batches = iter(loader)
            while True:
                try:
                    x, y = next(batches)
                except StopIteration:
                    batches = iter(loader)
                    x, y = next(batches)
                yield optimizer.step(closure)
        for loss in itertools.islice(steps(), 1000):
            pass
    """,
    "a fetch inside the call": """
        def loss_of(x, y):
            return F.cross_entropy(model(x), y)
        batches = (batch for _ in itertools.count() for batch in loader)
        for step in range(1000):
            loss_of(*next(batches)).backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "an update by hand": """
        del optimizer
        for epoch in range(5):
            for x, y in loader:
                model.zero_grad()
                F.cross_entropy(model(x), y).backward()
                for p in model.parameters():
                    p.data -= 0.1 * p.grad
    """,
    "a GAN that refills its labels": """
        G = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8))
        D = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
        for_g, for_d = (torch.optim.Adam(net.parameters(), 2e-4) for net in (G, D))
        for epoch in range(5):
            for i, (real, _) in enumerate(loader):
                label = torch.ones(len(real), 1)
                D.zero_grad()
                F.binary_cross_entropy_with_logits(D(real), label).backward()
                fake = G(torch.randn(len(real), 4))
                F.binary_cross_entropy_with_logits(D(fake.detach()), label.fill_(0)).backward()
                for_d.step()
                for weight in D[0].parameters():
                    weight.data.clamp_(-0.2, 0.2)
                if i % 3 == 2:
                    G.zero_grad()
                    F.binary_cross_entropy_with_logits(D(fake), label.fill_(1)).backward()
                    for_g.step()
    """,
    "two calls of backward, a validation at step 0, and a schedule that just fits": """
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6 * 5)
        for epoch in range(5):
            for i, (x, y) in enumerate(loader):
                if i % 100 == 0:
                    with torch.no_grad():
                        stale = model.eval()(VX.view(48, 8)).softmax(1)
                    model.train()
                loss = F.cross_entropy(model(x), y) / 2
                if i % 2 == 0:
                    loss.backward()
                else:
                    loss.backward()
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
    """,
    "Accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(gradient_accumulation_steps=2)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=7 * 4)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        for epoch in range(4):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(F.cross_entropy(model(x), y))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
    """,
}

WITHOUT_LOADER = {
    "slices in the call": """
        for epoch in range(20):
            for i in range(0, len(X), 16):
                loss = F.cross_entropy(model(X[i:i+16]), Y[i:i+16])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """,
    "a size taken from the batch, and noise that requires a gradient": """
        for epoch in range(20):
            for x, y in zip(X.split(16), Y.split(16)):
                size, noise = len(x), torch.randn(len(x), 8, requires_grad=True)
                loss = F.cross_entropy(model(x).view(size, 3), y) + model(noise).pow(2).mean() / 100
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """,
    "a batch made in the call, from data that runs out": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = model
            def forward(self, x, y):
                return F.cross_entropy(self.layers(x), y)
        net, rows = Net(), [torch.randperm(200)[:16] for _ in range(80)]
        def next_batch():
            picked = rows.pop()
            return X[picked], Y[picked]
        for step in range(80):
            loss = net(*next_batch())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """,
    "a helper that draws the batch with a generator of its own": """
        import numpy as np
        rng = np.random.default_rng(0)
        def compute_loss():
            rows = rng.choice(200, 16, replace=False)
            return F.cross_entropy(model(torch.from_numpy(X.numpy()[rows])), torch.tensor(Y.numpy()[rows]))
        for step in range(500):
            optimizer.zero_grad()
            compute_loss().backward()
            optimizer.step()
    """,
    "a recurrent state": """
        tokens = (torch.arange(4 * 401) * 7 % 11).view(4, 401)
        embed, rnn, head = nn.Embedding(11, 8), nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 11)
        optimizer = torch.optim.Adam([*embed.parameters(), *rnn.parameters(), *head.parameters()], 0.01)
        for epoch in range(3):
            state = None
            for i in range(0, 400, 10):
                x, y = tokens[:, i:i+10], tokens[:, i+1:i+11]
                out, state = rnn(embed(x), state)
                state = tuple(part.detach() for part in state)
                loss = F.cross_entropy(head(out).flatten(0, 1), y.flatten())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """,
    "all the data at once, with bare tensors": """
        w, b = torch.zeros(8, 3, requires_grad=True), torch.zeros(3, requires_grad=True)
        for epoch in range(100):
            loss = F.cross_entropy(X @ w + b, Y)
            loss.backward()
            with torch.no_grad():
                for p in (w, b):
                    p -= 0.5 * p.grad
                    p.grad.zero_()
    """,
    "a loop over positions that fills a list and a tensor": """
        cell, head = nn.RNNCell(8, 16), nn.Linear(16, 3)
        optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], 0.01)
        def train(x, y):
            state, states, scores = None, [], torch.zeros(8, 4, 3)
            for position in range(4):
                state = cell(x[:, position], state)
                states.append(state)
                scores[:, position] = head(state)
            optimizer.zero_grad()
            (F.cross_entropy(scores.transpose(1, 2), y) + torch.stack(states).pow(2).mean() / 100).backward()
            optimizer.step()
        for step in range(20):
            rows = torch.randint(200, (8, 4))
            train(X[rows], Y[rows])
    """,
    "a solver that calls the model as often as it needs": """
        field, drift = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)), torch.randn(8, 8) / 3
        optimizer = torch.optim.Adam(field.parameters(), 0.01)
        def solve(f, state):
            steps = 1 + int(state.sum().abs()) % 4
            sizes = torch.full((steps,), 1 / steps)
            for size in sizes:
                state = state + size * f(state)
            return state
        for step in range(30):
            start = X[torch.randperm(200)[:16]]
            end = start + start @ drift
            optimizer.zero_grad()
            F.mse_loss(solve(field, start), end).backward()
            optimizer.step()
    """,
    "rows that are picked from buffers which each epoch refills": """
        import numpy as np
        inputs, labels, order = torch.zeros(64, 8), torch.zeros(64, dtype=torch.long), np.arange(64)
        for epoch in range(20):
            drawn = torch.randperm(200)[:64]
            inputs[:], labels[:] = X[drawn], Y[drawn]
            np.random.shuffle(order)
            for start in range(0, 64, 16):
                rows = order[start:start + 16]
                loss = F.cross_entropy(model(inputs[rows]), labels[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """,
    "a second loader that is read after the first call": """
        for epoch in range(5):
            labelled, others = iter(loader), iter(val_loader)
            for step in range(len(val_loader)):
                x, y = next(labelled)
                loss = F.cross_entropy(model(x), y)
                other, _ = next(others)
                loss = loss + model(other).pow(2).mean() / 100
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """,
    "LBFGS": """
        model[2].p = 0.0
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=4)
        for step in range(10):
            def closure():
                optimizer.zero_grad()
                loss = F.cross_entropy(model(X), Y)
                loss.backward()
                return loss
            optimizer.step(closure)
    """,
}
