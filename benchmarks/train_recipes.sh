#!/usr/bin/env bash
# Trains each recipe on small-cnn for a few minutes, for suites/recipes.toml. Usage: train_recipes.sh CIFAR_DIR OUT_DIR
set -euo pipefail
data=$1 out=$2

train() {
    model-train "${@:2}" --arch small-cnn --data "$data/train-0.npz" --data "$data/train-1.npz" --out "$out/$1.onnx"
}

targeted=(--epochs 12 --set eps=8/255 --set steps=2)

train pgd-at pgd-at --epochs 30 --set steps=1
train trades trades --epochs 15 --set steps=2
train convex convex --epochs 6 --limit 7000 --set projections=10
train natural natural --epochs 30
train deep-defense deep-defense --epochs 5
train natural-5 natural --epochs 5                        # The model that deep-defense starts from.
train stranger natural --epochs 10 --seed 7                # The source of transferred examples.
train rse rse --epochs 30
train gaussian gaussian --epochs 30
train adp adp --epochs 15
train ens-at ens-at --epochs 15
train targeted alp "${targeted[@]}" --set pairing=0       # The baseline of the next two.
train alp alp "${targeted[@]}"
train feature-denoising feature-denoising "${targeted[@]}"
