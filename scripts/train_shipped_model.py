"""Rebuild version 1 of model_repository/mnist from the full MNIST set.

python scripts/train_shipped_model.py [FOLDER_OF_THE_FOUR_FILES]
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from workbench import mnist
from workbench._models.adding.sources import export_keras
from workbench._models.repository import Repository

SHIPPED = Path(__file__).parents[1] / "model_repository/mnist"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", nargs="?")
    data_dir = parser.parse_args().data_dir
    if mnist.load(data_dir).source == "packaged":
        parser.error("the full set is needed: name a folder of the four MNIST files")

    training = mnist.train(epochs=40, augment=True, seed=0, data_dir=data_dir)
    model = training.result()
    print(training)
    with TemporaryDirectory() as scratch:
        folder = Repository(Path(scratch)).model("mnist")
        folder.path.mkdir()
        shutil.copy(SHIPPED / "config.pbtxt", folder.config_path)
        export_keras(model, folder, format="savedmodel")
        shutil.rmtree(SHIPPED / "1", ignore_errors=True)
        shutil.copytree(folder.path / "1", SHIPPED / "1")


if __name__ == "__main__":
    main()
