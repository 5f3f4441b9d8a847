"""The attention workload in DyNet, whose vectors are columns and whose batch axis is last."""

import os

import inputs
import numpy as np
from inputs import Pass


def attention() -> Pass:
    # DyNet greets on standard output, where compare.py expects numbers.
    output = os.dup(1)
    os.dup2(2, 1)
    import dynet as dy

    os.dup2(output, 1)

    model, constants = dy.ParameterCollection(), dy.ParameterCollection()

    def add(collection: dy.ParameterCollection, values: np.ndarray) -> dy.Parameters:
        return collection.add_parameters(values.T.shape, init=dy.NumpyInitializer(values.T))

    *maps, rows, cell, output = inputs.decoder_weights()
    keys, query, score, cell, output = (add(model, each) for each in [*maps, cell, output])
    table = model.add_lookup_parameters(rows.shape)
    table.init_from_array(rows)
    trainer = dy.SimpleSGDTrainer(model, learning_rate=0.01)
    trainer.set_clip_threshold(-1)
    base = add(constants, inputs.values(7, (16, 50, 512), 1))
    tokens, scales = inputs.indices(8, (21, 16), 1000).tolist(), inputs.memory_scales()

    # The trainer and the parameters do not keep their collections alive.
    def run(_collections: object = (model, constants)) -> float:
        dy.renew_cg()
        memory = dy.reshape(dy.const_parameter(base) * next(scales), (512, 50), batch_size=16)
        state, losses = dy.zeros(256, batch_size=16), []
        for position in range(20):
            energies = dy.tanh(dy.colwise_add(keys * memory, query * state))
            context = memory * dy.softmax(dy.reshape(score * energies, (50,), batch_size=16))
            joined = [dy.lookup_batch(table, tokens[position]), context, state]
            state = dy.tanh(cell * dy.concatenate(joined))
            each = dy.pickneglogsoftmax_batch(output * state, tokens[position + 1])
            losses.append(dy.mean_batches(each))
        loss = dy.esum(losses)
        value = loss.value()
        loss.backward()
        trainer.update()
        return value

    return run


if __name__ == "__main__":
    inputs.serve(attention())
